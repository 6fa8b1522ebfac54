package fabric

import (
	"context"
	"errors"
	"fmt"

	"github.com/mlx5/mlx5/pkg/mad"
)

// Counter is one counter of a port, under the name that perfquery gives it.
type Counter struct {
	Name  string
	Value uint64
	// Fault says that a healthy link leaves this counter at zero.
	Fault bool
}

// Reading is the counters of one port.
type Reading struct {
	Port     *Port
	Basic    mad.PortCounters
	Extended *mad.ExtendedCounters // nil if the port has none
	Err      error

	offers mad.ClassPortInfo
}

// Counters lists the port's counters, each in the widest form that it has. Data is
// counted in words of four bytes. The list is empty if the port could not be read.
func (r *Reading) Counters() []Counter {
	if r.Err != nil {
		return nil
	}
	b := &r.Basic
	var e mad.ExtendedCounters
	if r.Extended != nil {
		e = *r.Extended
	}
	if r.Extended == nil {
		e.XmitData, e.RcvData = uint64(b.XmitData), uint64(b.RcvData)
		e.XmitPackets, e.RcvPackets = uint64(b.XmitPackets), uint64(b.RcvPackets)
	}
	wider := func(basic uint32, extended uint64) uint64 {
		if r.Extended != nil && r.offers.HasExtendedErrors() {
			return extended
		}
		return uint64(basic)
	}
	return []Counter{
		{"SymbolErrorCounter", wider(uint32(b.SymbolErrors), e.SymbolErrors), true},
		{"LinkErrorRecoveryCounter", wider(uint32(b.LinkErrorRecoveries), e.LinkErrorRecoveries), true},
		{"LinkDownedCounter", wider(uint32(b.LinkDowned), e.LinkDowned), true},
		{"PortRcvErrors", wider(uint32(b.RcvErrors), e.RcvErrors), true},
		{"PortRcvRemotePhysicalErrors", wider(uint32(b.RcvRemotePhysicalErrors), e.RcvRemotePhysicalErrors), true},
		{"PortRcvSwitchRelayErrors", wider(uint32(b.RcvSwitchRelayErrors), e.RcvSwitchRelayErrors), false},
		{"PortXmitDiscards", wider(uint32(b.XmitDiscards), e.XmitDiscards), true},
		{"PortXmitConstraintErrors", wider(uint32(b.XmitConstraintErrors), e.XmitConstraintErrors), false},
		{"PortRcvConstraintErrors", wider(uint32(b.RcvConstraintErrors), e.RcvConstraintErrors), false},
		{"LocalLinkIntegrityErrors", wider(uint32(b.LocalLinkIntegrityErrors), e.LocalLinkIntegrityErrors), true},
		{"ExcessiveBufferOverrunErrors", wider(uint32(b.ExcessiveBufferOverruns), e.ExcessiveBufferOverruns), true},
		{"QP1Dropped", wider(uint32(b.QP1Dropped), e.QP1Dropped), false},
		{"VL15Dropped", wider(uint32(b.VL15Dropped), e.VL15Dropped), false},
		{"PortXmitWait", wider(b.XmitWait, e.XmitWait), false},
		{"PortXmitData", e.XmitData, false},
		{"PortRcvData", e.RcvData, false},
		{"PortXmitPkts", e.XmitPackets, false},
		{"PortRcvPkts", e.RcvPackets, false},
	}
}

// Faults says in words what is wrong with the port's link. It is empty for a healthy one.
func (r *Reading) Faults() []string {
	var faults []string
	if l := r.Port.Link; l != nil && l.State != mad.PortActive {
		faults = append(faults, fmt.Sprint("the link is in state ", l.State))
	}
	if r.Err != nil {
		faults = append(faults, r.Err.Error())
	}
	for _, c := range r.Counters() {
		if c.Fault && c.Value > 0 {
			faults = append(faults, fmt.Sprintf("%s=%d", c.Name, c.Value))
		}
	}
	return faults
}

// Cabled returns both ends of every link.
func (f *Fabric) Cabled() []*Port {
	ports := make([]*Port, 0, 2*len(f.Links))
	for _, l := range f.Links {
		ports = append(ports, l.A, l.B)
	}
	return ports
}

// ReadCounters reads the counters of the ports. A port that cannot be read has
// the reason in its Err.
func ReadCounters(ctx context.Context, c *mad.Client, ports []*Port) ([]*Reading, error) {
	readings := make([]*Reading, len(ports))
	sharing := map[mad.LID][]*Reading{} // a switch has one agent for all its ports
	var lids []mad.LID
	for i, p := range ports {
		readings[i] = &Reading{Port: p}
		if p.LID == 0 {
			readings[i].Err = errNoLID
		} else if sharing[p.LID] = append(sharing[p.LID], readings[i]); len(sharing[p.LID]) == 1 {
			lids = append(lids, p.LID)
		}
	}
	err := each(ctx, c, lids, func(lid mad.LID) mad.Message {
		return mad.Request(mad.Addr{LID: lid}, mad.MethodGet, 0, new(mad.ClassPortInfo))
	}, func(lid mad.LID, m *mad.Message, err error) {
		for _, r := range sharing[lid] {
			if r.Err = err; err == nil {
				r.Err = m.Decode(&r.offers)
			}
			if r.offers.HasExtendedCounters() {
				r.Extended = new(mad.ExtendedCounters)
			}
		}
	})
	if err != nil {
		return nil, err
	}
	return readings, visit(ctx, c, readings, mad.MethodGet, func(r *Reading) (*mad.PortCounters, *mad.ExtendedCounters) {
		return &r.Basic, r.Extended
	})
}

// ResetCounters clears the counters of the ports that were read, and leaves the
// readings as they are. Its error names each port that could not be cleared.
func ResetCounters(ctx context.Context, c *mad.Client, readings []*Reading) error {
	var cleared []*Reading
	for _, r := range readings {
		if r.Err == nil {
			cleared = append(cleared, new(*r))
		}
	}
	err := visit(ctx, c, cleared, mad.MethodSet, func(r *Reading) (*mad.PortCounters, *mad.ExtendedCounters) {
		const xmitWaitAndQP1Dropped, everyError = 0x03, 0x3fff
		basic := &mad.PortCounters{CounterSelect: 0xffff, CounterSelect2: xmitWaitAndQP1Dropped}
		if r.Extended == nil {
			return basic, nil
		}
		extended := &mad.ExtendedCounters{CounterSelect: 0xff}
		if r.offers.HasExtendedErrors() {
			extended.CounterSelect2 = everyError
		}
		return basic, extended
	})
	failures := []error{err}
	for _, r := range cleared {
		if r.Err != nil {
			failures = append(failures, fmt.Errorf("clearing %v: %w", r.Port, r.Err))
		}
	}
	return errors.Join(failures...)
}

// visit applies a method to both kinds of counter of each port that has not failed.
func visit(ctx context.Context, c *mad.Client, readings []*Reading, method mad.Method, values func(*Reading) (*mad.PortCounters, *mad.ExtendedCounters)) error {
	type job struct {
		*Reading
		value mad.Attribute
	}
	var jobs []job
	for _, r := range readings {
		if r.Err != nil {
			continue
		}
		basic, extended := values(r)
		basic.PortSelect = r.Port.Number
		jobs = append(jobs, job{r, basic})
		if extended != nil {
			extended.PortSelect = r.Port.Number
			jobs = append(jobs, job{r, extended})
		}
	}
	return each(ctx, c, jobs, func(j job) mad.Message {
		return mad.Request(mad.Addr{LID: j.Port.LID}, method, 0, j.value)
	}, func(j job, m *mad.Message, err error) {
		if err == nil {
			err = m.Decode(j.value)
		}
		if err != nil {
			j.Err = err
		}
	})
}
