package emu

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/mlx5/mlx5/internal/ibsim"
	"github.com/mlx5/mlx5/pkg/wire"
)

const (
	simulatorPoll    = 200 * time.Millisecond // ibsim tells of no change to our port
	simulatorTimeout = 10 * time.Second
	// ownQuestion marks, in bits 47 to 32 of the TID, what firmware asks for itself.
	// ibsim takes the bits above.
	ownQuestion = 0xe3e3
)

// simulator is a cable to ibsim, which carries only MADs and plays our node's agents itself.
type simulator struct {
	conn      *ibsim.Conn
	answers   chan datagram
	questions uint32
	done      chan struct{}
	workers   sync.WaitGroup
}

func (c *Card) attachSimulator() (*simulator, error) {
	conn, err := ibsim.Dial(c.config.Simulator, c.config.Node)
	if err != nil {
		return nil, fmt.Errorf("emu: %w", err)
	}
	s := &simulator{conn: conn, answers: make(chan datagram, 4), done: make(chan struct{})}
	s.workers.Go(func() { s.receive(c.inbox) })
	for kind, into := range map[uint16]*attribute{attributeNodeInfo: &c.ib.nodeInfo, attributeDescription: &c.ib.description} {
		m := datagram{1, classSubnet, 1, methodGet}
		be.PutUint16(m[madAttribute:], kind)
		err = errors.Join(err, s.ask(&m))
		*into = *m.data()
	}
	if err == nil && nodeType.Get(c.ib.nodeInfo[:]) == typeSwitch {
		err = errors.New("the node is a switch, and a card can stand only for a host: name one in SIM_HOST")
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("emu: attaching to ibsim: %w", err), s.detach())
	}
	c.ib.portInfo, c.ib.pkeys = s.readPort()
	s.workers.Go(func() { s.mirror(c) })
	return s, nil
}

func (s *simulator) detach() error {
	close(s.done)
	defer s.workers.Wait()
	return s.conn.Close()
}

// readPort gives a port that is down if the simulator has gone.
func (s *simulator) readPort() (info attribute, pkeys [pkeyCount]uint16) {
	info, err := s.conn.PortInfo()
	if err != nil {
		portState.Set(info[:], portDown)
		return info, pkeys
	}
	block, _ := s.conn.PKeys()
	for i := range len(block) / 2 {
		pkeys[i] = be.Uint16(block[2*i:])
	}
	return info, pkeys
}

func (s *simulator) mirror(c *Card) {
	for {
		select {
		case <-s.done:
			return
		case <-time.After(simulatorPoll):
		}
		info, pkeys := s.readPort()
		c.lock()
		c.changePort(&info, &pkeys)
		c.mu.Unlock()
	}
}

// ask has the simulator answer a request to our own node. The card's lock keeps to one at a time.
func (s *simulator) ask(m *datagram) error {
	s.questions++
	frames := make([]ibsim.Frame, 1)
	frames[0].Address(permissiveLID, 0)
	q := (*datagram)(frames[0].MAD())
	copy(q[:madInitialPath], m[:])
	q[madClass], q[madHopPointer], q[madHopCount] = classDirected, 0, 0
	be.PutUint64(q[madTID:], ownQuestion<<32|uint64(s.questions))
	be.PutUint32(q[madMKey+8:], permissiveLID<<16|permissiveLID)
	// The simulator's losses apply to these too.
	for deadline := time.Now().Add(simulatorTimeout); time.Now().Before(deadline); {
		if err := s.conn.Send(frames); err != nil {
			return err
		}
		select {
		case answer := <-s.answers:
			if be.Uint32(answer[madTID+4:]) == s.questions {
				*m.data() = *answer.data()
				m.respond(be.Uint16(answer[madStatus:]) &^ (directionBack << 8))
				return nil
			}
		case <-time.After(simulatorPoll / 4):
		}
	}
	return errors.New("ibsim does not answer for its node")
}

func (s *simulator) send(p *wire.InfiniBand) {
	frames := make([]ibsim.Frame, 1)
	frames[0].Address(p.LRH.DLID, p.DestQP)
	m := (*datagram)(frames[0].MAD())
	if *m = datagram(p.Payload); m[madClass] == classDirected {
		if m[madHopPointer] != 1 {
			return // as the first switch would drop it
		}
		m[madHopPointer] = 0 // the simulator takes the first step itself
	}
	_ = s.conn.Send(frames) // if it has gone, the port is about to go down
}

func (s *simulator) receive(inbox *frameQueue) {
	var frame []byte
	for frames := make([]ibsim.Frame, 32); ; {
		n, err := s.conn.Receive(frames)
		if err != nil {
			return
		}
		for i := range frames[:n] {
			m := (*datagram)(frames[i].MAD())
			if m[madClass] == classDirected && m[madHopCount] == 0 && be.Uint16(m[madTID+2:]) == ownQuestion {
				select {
				case s.answers <- *m:
				default:
				}
				continue
			}
			var p wire.InfiniBand
			p.LRH.DLID = frames[i].Destination()
			p.LRH.SLID, p.DETH.SourceQP = frames[i].Source()
			p.Opcode, p.PKey, p.Payload = wire.UD|wire.SendOnly, defaultPKey, m[:]
			switch m[madClass] {
			case classDirected:
				m[madHopPointer] = 1
				fallthrough
			case classSubnet:
				p.LRH.VL = managementLane
			default:
				p.DestQP, p.DETH.QKey = gsiNumber, gsiQKey
			}
			frame = appendInfiniBand(frame[:0], &p)
			inbox.push(frame, fromWire)
		}
	}
}
