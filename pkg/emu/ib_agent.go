package emu

import (
	"cmp"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/wire"
)

// A datagram is a MAD. Offsets and codes are from Linux's ib_mad.h and ib_smi.h.
type datagram [256]byte

const (
	madClass       = 1
	madMethod      = 3
	madStatus      = 4
	madHopPointer  = 6
	madHopCount    = 7
	madTID         = 8
	madAttribute   = 16
	madModifier    = 20
	madMKey        = 24
	madData        = 64
	madInitialPath = 128
	madReturnPath  = 192

	classSubnet, classDirected                             = 0x01, 0x81
	classAdministration, classPerformance, classConnection = 0x03, 0x04, 0x07
	methodGet, methodSet, methodGetTable, methodResponse   = 0x01, 0x02, 0x12, 0x80

	directionBack     = 0x80 // in the first byte of the status
	statusUnsupported = 0x0c
	statusInvalid     = 0x1c

	attributeClassPortInfo = 0x01
	attributeDescription   = 0x10
	attributeNodeInfo      = 0x11
	attributeSwitchInfo    = 0x12
	attributeGUIDInfo      = 0x14
	attributePortInfo      = 0x15
	attributePKeys         = 0x16
	attributeForwarding    = 0x19
	attributeSMInfo        = 0x20
	attributeCounters      = 0x12
	attributeWideCounters  = 0x1d
	attributePath          = 0x35
)

func (m *datagram) attribute() uint16 { return be.Uint16(m[madAttribute:]) }
func (m *datagram) modifier() uint32  { return be.Uint32(m[madModifier:]) }
func (m *datagram) data() *attribute  { return (*attribute)(m[madData:]) }
func (m *datagram) asks() bool        { return m[madMethod] == methodGet || m[madMethod] == methodSet }
func (m *datagram) returning() bool   { return m[madStatus]&directionBack != 0 }

func (m *datagram) respond(status uint16) {
	if m[madMethod] == methodSet {
		m[madMethod] = methodGet
	}
	m[madMethod] |= methodResponse
	be.PutUint16(m[madStatus:], status)
}

// managementIn returns the MAD in a packet for QP0 or QP1, or nil.
func managementIn(p *wire.InfiniBand) *datagram {
	if p.DestQP > gsiNumber || p.Opcode != wire.UD|wire.SendOnly || len(p.Payload) != len(datagram{}) {
		return nil
	}
	return (*datagram)(p.Payload)
}

// answerTo returns the packet that carries m back to where request came from.
func answerTo(request *wire.InfiniBand, m *datagram) *wire.InfiniBand {
	p := *request
	p.LRH.DLID, p.LRH.SLID, p.GRH.DGID, p.GRH.SGID = p.LRH.SLID, p.LRH.DLID, p.GRH.SGID, p.GRH.DGID
	p.DestQP, p.DETH.SourceQP, p.Payload = p.DETH.SourceQP, p.DestQP, m[:]
	if m[madClass] == classDirected {
		m[madStatus] |= directionBack
	}
	return &p
}

func (c *Card) receiveSubnetManagement(p *wire.InfiniBand, m *datagram) bool {
	directed := m[madClass] == classDirected
	if directed {
		m = new(*m) // other cards may be reading the frame
		if p.Payload = m[:]; c.ib.managed && !c.ib.standIn.lastHop(m) {
			return false
		}
	}
	if !m.asks() || m.attribute() == attributeSMInfo || c.config.DriverRelays {
		return c.deliverByLID(c.smi, p)
	}
	if hops := m[madHopCount]; directed {
		if hops == 0 || hops >= 64 || m[madHopPointer] != hops {
			return false // it is meant to go on, and we are no switch
		}
		m[madReturnPath+int(hops)] = 1
	}
	if c.answerSubnet(m, true) {
		c.emit(answerTo(p, m))
	}
	return true
}

func (c *Card) processMAD(cmd *command) error {
	const skipMKey = 1
	if err := cmp.Or(need(c.ib != nil, "MAD_IFC on an Ethernet port"), within(prm.MADIfcIn.Port, cmd.in, 1, 1)); err != nil {
		return err
	}
	m := datagram(prm.MADIfcIn.MAD.Bytes(cmd.in))
	switch class := m[madClass]; {
	case !m.asks():
		return refuse(badParameter, "MAD_IFC with method %#x", m[madMethod])
	case class == classPerformance:
		c.answerPerformance(&m)
	case class != classSubnet && class != classDirected:
		m.respond(statusUnsupported)
	case c.ib.simulator != nil:
		if err := c.ib.simulator.ask(&m); err != nil {
			return refuse(badSystemState, "%v", err)
		}
	case !c.answerSubnet(&m, cmd.opMod&skipMKey == 0):
		return refuse(badParameter, "the M_Key is wrong")
	}
	copy(prm.MADIfcOut.ResponseMADPacket.Bytes(cmd.out), m[:])
	return nil
}

// answerSubnet turns a Get or a Set into its response, unless its M_Key earns it none.
func (c *Card) answerSubnet(m *datagram, checkKey bool) bool {
	ib, set, data := c.ib, m[madMethod] == methodSet, m.data()
	key, protection := portMKey.Get(ib.portInfo[:]), portProtection.Get(ib.portInfo[:])
	trusted := !checkKey || key == 0 || key == be.Uint64(m[madMKey:])
	if !trusted && (set || protection >= 2) {
		portKeyFaults.Set(ib.portInfo[:], min(portKeyFaults.Get(ib.portInfo[:])+1, 0xffff))
		return false
	}
	var status uint16
	switch kind, block := m.attribute(), m.modifier(); {
	case kind == attributePortInfo && block <= 1:
		if set {
			status = c.setPortInfo(data[:])
		}
		if *data = attribute(c.portInfo()); !trusted && protection == 1 {
			portMKey.Set(data[:], 0)
		}
	case kind == attributePKeys && block < pkeyCount/32:
		pkeys := ib.pkeys
		for i := range uint32(32) {
			if set {
				pkeys[32*block+i] = be.Uint16(data[2*i:])
			}
			be.PutUint16(data[2*i:], pkeys[32*block+i])
		}
		c.changePort(&ib.portInfo, &pkeys)
	case kind == attributePortInfo || kind == attributePKeys:
		status = statusInvalid
	case !set && kind == attributeNodeInfo:
		*data = ib.nodeInfo
	case !set && kind == attributeDescription:
		*data = ib.description
	case !set && kind == attributeGUIDInfo && block == 0:
		*data = attribute{}
		copy(data[:], nodePortGUID.Bytes(ib.nodeInfo[:]))
	default:
		status = statusUnsupported
	}
	m.respond(status)
	return true
}

func (c *Card) setPortInfo(given []byte) (status uint16) {
	info := c.ib.portInfo
	state, wanted := portState.Get(info[:]), portState.Get(given)
	switch {
	case portLID.Get(given) >= firstMulticast || portMTU.Get(given) < 1 || portMTU.Get(given) > 5:
		return statusInvalid
	case wanted == portDown:
		portState.Set(info[:], portInit) // the link trains again
	case wanted == state+1 && wanted <= portActive:
		portState.Set(info[:], wanted)
	case wanted != 0:
		return statusInvalid
	}
	copyFields(info[:], given, []field{portMKey, portPrefix, portLID, portSMLID, portLease, portProtection, portLMC, portMTU, portSMSL, portKeyFaults, portTimeout})
	c.ib.managed = false
	c.changePort(&info, &c.ib.pkeys)
	if portReregister.Bool(given) {
		c.raisePortChange(prm.PortChangeSubtypeClientRereg)
	}
	return 0
}

func (c *Card) answerPerformance(m *datagram) {
	counts := &c.portCounts.vport
	if m[madMethod] == methodSet && be.Uint16(m[madData+2:]) != 0 {
		counts[sent][rdmaTraffic], counts[received][rdmaTraffic] = traffic{}, traffic{}
	}
	answerCounters(m, counts[sent][rdmaTraffic], counts[received][rdmaTraffic])
}

// answerCounters answers for a port that has had no errors.
func answerCounters(m *datagram, out, in traffic) {
	const offersWideCounters = 1 << 9
	data, values := m[madData:], []uint64{out.bytes / 4, in.bytes / 4, out.frames, in.frames}
	clear(data[4:])
	switch m.attribute() {
	case attributeClassPortInfo:
		be.PutUint32(data, 1<<24|1<<16|offersWideCounters)
	case attributeCounters:
		for i, v := range values {
			be.PutUint32(data[24+4*i:], uint32(min(v, 1<<32-1)))
		}
	case attributeWideCounters:
		for i, v := range append(values, out.frames, in.frames) { // all of them unicast
			be.PutUint64(data[8+8*i:], v)
		}
	default:
		m.respond(statusUnsupported)
		return
	}
	m.respond(0)
}
