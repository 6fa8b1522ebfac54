package port

import (
	"context"
	"errors"
	"net/netip"

	"github.com/google/gopacket/layers"

	"github.com/mlx5/mlx5/pkg/eth"
	"github.com/mlx5/mlx5/pkg/hca"
)

// The port's own queues are small: they carry a few frames a second.
const (
	hostBuffer = 512 << 10
	hostDepth  = 112
)

// startHost makes the steering root, and begins to answer for the port's addresses.
// On a function without raw Ethernet, only static neighbours are known.
func (p *Port) startHost(ctx context.Context) (err error) {
	p.host = newHost(&p.config)
	if !p.config.NoEthernet {
		p.raw, err = eth.New(ctx, p.device)
	}
	if p.config.NoEthernet || errors.Is(err, errors.ErrUnsupported) {
		p.host.claim.settle(nil)
		return nil
	} else if err != nil {
		return err
	}
	if p.host.sender, err = p.raw.NewSender(ctx, eth.SenderConfig{Depth: hostDepth, Without: eth.MultiPacket}); err != nil {
		return err
	}
	receiver, err := p.raw.NewControlReceiver(ctx, eth.ReceiverConfig{Rules: p.host.rules(), Buffer: hostBuffer, Without: eth.Compression})
	if err != nil {
		return err
	}
	p.host.done = p.device.Done()
	p.workers.Go(func() { p.host.serve(receiver) })
	if !p.host.addr.IsValid() {
		p.host.claim.settle(nil)
		return nil
	}
	p.workers.Go(func() { p.host.takeAddress(p.device) })
	return p.host.claim.awaitAtOpen(ctx)
}

// rules selects no more than the host needs, since some cards cannot pass the same frames on to the application.
func (h *host) rules() []eth.Rule {
	rules := []eth.Rule{{MAC: h.mac, EtherType: layers.EthernetTypeARP}, {MAC: eth.Broadcast, EtherType: layers.EthernetTypeARP}}
	if h.addr.Is4() {
		rules = append(rules, eth.Rule{Destination: netip.PrefixFrom(h.addr, 32), Protocol: layers.IPProtocolICMPv4})
	}
	macs := []hca.MAC{h.mac, groupMAC(allNodes)}
	for _, group := range h.groups() {
		macs = append(macs, groupMAC(group))
	}
	for _, mac := range macs {
		rules = append(rules, eth.Rule{MAC: mac, EtherType: layers.EthernetTypeIPv6, Protocol: layers.IPProtocolICMPv6})
	}
	return rules
}

// Ethernet returns the port's side for raw frames, which an InfiniBand port lacks.
func (p *Port) Ethernet() (*eth.Interface, error) {
	if p.raw == nil {
		return nil, &hca.UnsupportedError{Feature: "raw Ethernet on this function, or with ethernet=off,"}
	}
	return p.raw, nil
}

// Live is a port that was opened for its one [eth.Handle].
type Live struct {
	*eth.Handle
	Port *Port
}

// OpenLive takes the place of pcap.OpenLive in a gopacket program. It returns once the link is up.
func OpenLive(ctx context.Context, name string, config eth.ReceiverConfig) (*Live, error) {
	p, err := Open(ctx, name)
	if err != nil {
		return nil, err
	}
	live := &Live{Port: p}
	raw, err := p.Ethernet()
	if err == nil {
		live.Handle, err = raw.Open(ctx, config)
	}
	if err == nil {
		err = p.device.WaitLink(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, p.Close())
	}
	return live, nil
}

// Close closes the handle and then the port.
func (l *Live) Close() error { return errors.Join(l.Handle.Close(), l.Port.Close()) }
