package eth

import (
	"context"
	"errors"
	"sync"

	"github.com/google/gopacket/layers"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/hca"
)

// Key is the secret of the Toeplitz hash that spreads frames over queues.
type Key [40]byte

// StandardKey is the one with which Microsoft publishes test values for the hash.
var StandardKey = Key{
	0x6d, 0x5a, 0x56, 0xda, 0x25, 0x5b, 0x0e, 0xc2, 0x41, 0x67, 0x25, 0x3d, 0x43, 0xa3, 0x8f, 0xb0, 0xd0, 0xca, 0x2b, 0xcb,
	0xae, 0x7b, 0x30, 0xb4, 0x77, 0xcb, 0x2d, 0xa3, 0x80, 0x30, 0xf2, 0x0c, 0x6a, 0x42, 0xb7, 0x3b, 0xbe, 0xac, 0x01, 0xfa,
}

// steering leads frames to one receiver, or to several that were made together.
type steering struct {
	owner    *Interface
	table    *table
	onward   *table // where its frames go as well, or nil
	loopback bool
	key      Key
	first    *hca.Object // the queue for frames that are not hashed
	spread   *hca.Object // the RSS table, or nil

	mu        sync.Mutex
	entrances map[traffic]*hca.Object
	rules     map[Rule]*standing
	closed    bool
}

// traffic says which headers of a frame are hashed. The zero value hashes none.
type traffic struct {
	family   layers.EthernetType
	protocol layers.IPProtocol
}

// standing is a rule that the card applies.
type standing struct {
	entries  []*entry
	interest interest
}

// spreadOver makes the table in which a hash finds its queue.
func (s *steering) spreadOver(ctx context.Context, queues []*hca.Object) (err error) {
	size := s.owner.maxSpread
	in := hca.NewCommand(prm.CmdOpCreateRQT, 0, prm.CreateRQTIn.ByteSize+size*prm.RQNum.ByteSize)
	context := in[prm.CreateRQTIn.RQTContext.Offset/8:]
	prm.RQTC.RQTMaxSize.Set(context, uint64(size))
	prm.RQTC.RQTActualSize.Set(context, uint64(size))
	for n := range size {
		prm.RQNum.RQNum.Set(context[prm.RQTC.ByteSize+n*prm.RQNum.ByteSize:], uint64(queues[n%len(queues)].Number()))
	}
	s.spread, err = s.owner.device.Create(ctx, hca.ObjectSpec{Kind: "RSS table", Uses: queues, Create: in, Destroy: prm.CmdOpDestroyRQT})
	return err
}

// entrance returns the receive interface (TIR) for what an entry matches. Its context follows Linux's mlx5/core/en/tir.c.
func (s *steering) entrance(ctx context.Context, matched Rule) (*hca.Object, error) {
	var kind traffic
	if s.spread != nil && (matched.EtherType == ipv4 || matched.EtherType == ipv6) {
		if kind.family = matched.EtherType; matched.Protocol == tcp || matched.Protocol == udp {
			kind.protocol = matched.Protocol
		}
	}
	if made := s.entrances[kind]; made != nil {
		return made, nil
	}
	in := hca.NewCommand(prm.CmdOpCreateTIR, 0, prm.CreateTIRIn.ByteSize)
	tirc, to := prm.CreateTIRIn.Ctx.Bytes(in), s.first
	prm.TIRC.TransportDomain.Set(tirc, uint64(s.owner.transportDomain.Number()))
	if s.loopback { // despite its name, the bit allows (Linux, create_raw_packet_qp_tir)
		prm.TIRC.SelfLbBlock.Set(tirc, prm.TIRCSelfLbBlockBlockUnicast)
	}
	if kind.family == 0 {
		prm.TIRC.InlineRQN.Set(tirc, uint64(to.Number()))
	} else {
		to = s.spread
		prm.TIRC.DispType.Set(tirc, prm.TIRCDispTypeIndirect)
		prm.TIRC.IndirectTable.Set(tirc, uint64(to.Number()))
		prm.TIRC.RxHashFn.Set(tirc, prm.RxHashFnToeplitz)
		copy(prm.TIRC.RxHashToeplitzKey.Bytes(tirc), s.key[:])
		kind.describe(prm.TIRC.RxHashFieldSelectorOuter.Bytes(tirc))
	}
	made, err := s.owner.device.Create(ctx, hca.ObjectSpec{
		Kind: "Ethernet entrance", Uses: []*hca.Object{s.owner.transportDomain, to}, Create: in, Destroy: prm.CmdOpDestroyTIR,
	})
	if err == nil {
		s.entrances[kind] = made
	}
	return made, err
}

func (t traffic) describe(selector []byte) {
	fields := uint64(prm.HashFieldSelSrcIP | prm.HashFieldSelDstIP)
	if t.protocol != 0 {
		fields |= prm.HashFieldSelL4Sport | prm.HashFieldSelL4Dport
	}
	prm.RxHashFieldSelect.SelectedFields.Set(selector, fields)
	prm.RxHashFieldSelect.L3ProtType.SetBool(selector, t.family == ipv6)
	prm.RxHashFieldSelect.L4ProtType.SetBool(selector, t.protocol == udp)
}

// AddRule leads more frames here. The rule must differ from all others on the port.
// It is safe from any goroutine.
func (s *steering) AddRule(ctx context.Context, given Rule) error {
	rule, err := given.normal()
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return hca.ErrClosed
	}
	filter := &s.owner.filter
	if !filter.claim(ruleKey{s.table, rule}) {
		return &RuleError{given, "already leads to a receiver"}
	}
	added := &standing{interest: rule.interest(s.owner.MAC())}
	s.rules[rule] = added
	if err := errors.Join(filter.add(ctx, added.interest), s.apply(ctx, rule, added)); err != nil {
		return errors.Join(err, s.remove(rule))
	}
	return nil
}

func (s *steering) apply(ctx context.Context, rule Rule, added *standing) error {
	for _, m := range rule.matches(s.spread != nil) {
		tir, err := s.entrance(ctx, m.rule)
		if err != nil {
			return err
		}
		e, err := s.table.add(ctx, m, tir, s.onward)
		if err != nil {
			return err
		}
		added.entries = append(added.entries, e)
	}
	return nil
}

// RemoveRule undoes AddRule, or removes a rule that the receiver was made with. It is safe from any goroutine.
func (s *steering) RemoveRule(given Rule) error {
	rule, err := given.normal()
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case err != nil:
		return err
	case s.closed:
		return hca.ErrClosed
	case s.rules[rule] == nil:
		return &RuleError{given, "is not one of this receiver's"}
	}
	return s.remove(rule)
}

func (s *steering) remove(rule Rule) (err error) {
	for _, e := range s.rules[rule].entries {
		err = errors.Join(err, e.remove())
	}
	err = errors.Join(err, s.owner.filter.remove(s.rules[rule].interest))
	s.owner.filter.disclaim(ruleKey{s.table, rule})
	delete(s.rules, rule)
	return err
}

// removeAll leaves the entrances and the RSS table to close with the queues.
func (s *steering) removeAll() (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	for rule := range s.rules {
		err = errors.Join(err, s.remove(rule))
	}
	return err
}
