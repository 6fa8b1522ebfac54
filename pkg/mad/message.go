package mad

import (
	"cmp"
	"encoding/binary"
	"fmt"
)

var be = binary.BigEndian

// Size is the length of every MAD.
const Size = 256

// Byte offsets in a MAD, from Linux's ib_mad.h, ib_smi.h and ib_sa.h.
const (
	offBaseVersion  = 0
	offClass        = 1
	offClassVersion = 2
	offMethod       = 3
	offStatus       = 4
	offHopPointer   = 6
	offHopCount     = 7
	offTID          = 8
	offAttribute    = 16
	offModifier     = 20
	headerSize      = 24

	offMKey        = 24
	offDirectedLID = 32 // DrSLID, then DrDLID
	offInitialPath = 128
	offReturnPath  = 192

	offSMKey      = 36
	offRecordSize = 44 // in units of 8 bytes
	offMask       = 48

	offOUI = 36 // the low 24 bits of this word

	baseVersion  = 1
	directionBit = 0x8000 // in the status of a directed MAD: on its way back
)

// MAD is one management datagram as it is on the wire.
type MAD [Size]byte

// Class returns the management class.
func (m *MAD) Class() Class { return Class(m[offClass]) }

// Method returns the method.
func (m *MAD) Method() Method { return Method(m[offMethod]) }

// Attribute returns which attribute the MAD carries.
func (m *MAD) Attribute() AttributeID { return AttributeID(be.Uint16(m[offAttribute:])) }

func (m *MAD) tid() TID { return TID(be.Uint64(m[offTID:])) }

// Datagram is a MAD with its destination or, when received, its source.
type Datagram struct {
	Addr Addr
	MAD  MAD
}

// Message is a request, a response or a notice of any length.
type Message struct {
	Addr         Addr
	Class        Class // ClassSubnet becomes ClassSubnetDirected when Addr has a Route
	ClassVersion uint8 // 0 means the current one
	Method       Method
	Status       Status
	TID          TID // a Client sets it on requests
	Attribute    AttributeID
	Modifier     uint32

	Key        uint64 // M_Key in subnet management, SM_Key in subnet administration
	Mask       Mask   // subnet administration: the fields of Data that count
	RecordSize int    // subnet administration: bytes from one record to the next, a multiple of 8
	OUI        uint32 // vendor classes

	// Data follows the class's headers. In a message that came in one plain MAD it
	// is padded to the MAD's end: 232 bytes for the connection manager.
	Data []byte
	// Segmented says that the message travels by RMPP, which keeps the length of
	// Data. It is implied for tables and for Data that does not fit one MAD.
	Segmented bool

	back returnTrip
}

// returnTrip is what the answer to a directed request must repeat.
type returnTrip struct {
	path string
	lids uint32
}

// Parse reads the message in one datagram. Its Data points into d.
func Parse(d *Datagram) (Message, error) {
	if err := d.check(); err != nil {
		return Message{}, err
	}
	var m Message
	m.decode(d)
	return m, nil
}

// check refuses what decode could not read, and completes a directed address.
func (d *Datagram) check() error {
	b := &d.MAD
	if b[offBaseVersion] != baseVersion {
		return fmt.Errorf("%w: base version %d", ErrMalformed, b[offBaseVersion])
	}
	d.Addr.Route = Route{}
	if b.Class() == ClassSubnetDirected {
		hops := int(b[offHopCount])
		if hops > MaxHops {
			return fmt.Errorf("%w: a route of %d hops", ErrMalformed, hops)
		}
		d.Addr.Route = Route{"\x00" + string(b[offInitialPath+1:][:hops])}
	}
	return nil
}

func (m *Message) decode(d *Datagram) {
	b := &d.MAD
	from, to := b.Class().data()
	*m = Message{
		Addr:         d.Addr,
		Class:        b.Class(),
		ClassVersion: b[offClassVersion],
		Method:       b.Method(),
		Status:       Status(be.Uint16(b[offStatus:])),
		TID:          b.tid(),
		Attribute:    b.Attribute(),
		Modifier:     be.Uint32(b[offModifier:]),
		Data:         b[from:to:to],
		Segmented:    b.isRMPP(),
	}
	switch {
	case m.Class.IsSubnetManagement():
		m.Key = be.Uint64(b[offMKey:])
	case m.Class == ClassSubnetAdmin:
		m.Key = be.Uint64(b[offSMKey:])
		m.RecordSize = 8 * int(be.Uint16(b[offRecordSize:]))
		m.Mask = Mask(be.Uint64(b[offMask:]))
	case m.Class.hasOUI():
		m.OUI = be.Uint32(b[offOUI:]) & 0xffffff
	}
	if m.Class == ClassSubnetDirected {
		m.Status &^= directionBit
		if !m.Method.IsResponse() {
			m.back = returnTrip{string(b[offReturnPath:]), be.Uint32(b[offDirectedLID:])}
		}
	}
}

// encode writes m into d. It leaves out Data if m must be sent in segments, and
// reports that.
func (m *Message) encode(d *Datagram) (segmented bool, err error) {
	class, err := m.address(d)
	if err != nil {
		return false, err
	}
	b := &d.MAD
	*b = MAD{baseVersion, byte(class), cmp.Or(m.ClassVersion, class.version()), byte(m.Method)}
	be.PutUint16(b[offStatus:], uint16(m.Status))
	be.PutUint64(b[offTID:], uint64(m.TID))
	be.PutUint16(b[offAttribute:], uint16(m.Attribute))
	be.PutUint32(b[offModifier:], m.Modifier)
	segmented = m.Segmented
	switch {
	case class.IsSubnetManagement():
		be.PutUint64(b[offMKey:], m.Key)
	case class == ClassSubnetAdmin:
		if m.RecordSize&^(0xffff*8) != 0 {
			return false, fmt.Errorf("%w: record size %d", ErrMalformed, m.RecordSize)
		}
		be.PutUint64(b[offSMKey:], m.Key)
		be.PutUint16(b[offRecordSize:], uint16(m.RecordSize/8))
		be.PutUint64(b[offMask:], uint64(m.Mask))
		segmented = segmented || m.Method == MethodGetTableResp || m.Method&^responseBit == MethodGetMulti
	case class.hasOUI():
		be.PutUint32(b[offOUI:], m.OUI&0xffffff)
	}
	if class == ClassSubnetDirected {
		m.encodeRoute(b)
	}
	from, to := class.data()
	if !segmented && len(m.Data) <= to-from {
		copy(b[from:], m.Data)
		return false, nil
	}
	if !class.hasRMPP() {
		return false, fmt.Errorf("%w: class %#02x carries %d bytes in one MAD and cannot use several", ErrTooLarge, uint8(class), to-from)
	}
	if len(m.Data) > MaxMessage {
		return false, fmt.Errorf("%w: %d bytes, and the limit is %d", ErrTooLarge, len(m.Data), MaxMessage)
	}
	return true, nil
}

// address fills in the defaults of m's address, and returns the class that goes with it.
func (m *Message) address(d *Datagram) (Class, error) {
	d.Addr = m.Addr
	switch a := &d.Addr; {
	case a.Route.IsValid():
		if !m.Class.IsSubnetManagement() || a.Route.Hops() > MaxHops {
			return 0, fmt.Errorf("%w: a directed route carries only subnet management, for at most %d hops", ErrMalformed, MaxHops)
		}
		a.LID = cmp.Or(a.LID, PermissiveLID)
		return ClassSubnetDirected, nil
	case a.LID == 0 && !a.GID.IsValid():
		return 0, fmt.Errorf("%w: the address has no route, LID or GID", ErrMalformed)
	case m.Class.IsSubnetManagement():
		return ClassSubnet, nil
	default:
		a.QP, a.QKey = cmp.Or(a.QP, 1), cmp.Or(a.QKey, GeneralQKey)
		return m.Class, nil
	}
}

func (m *Message) encodeRoute(b *MAD) {
	b[offHopCount] = byte(m.Addr.Route.Hops())
	copy(b[offInitialPath:offReturnPath], m.Addr.Route.path)
	be.PutUint32(b[offDirectedLID:], cmp.Or(m.back.lids, 0xffffffff))
	if m.Method.IsResponse() {
		b[offStatus] |= directionBit >> 8
		b[offHopPointer] = b[offHopCount] + 1
		copy(b[offReturnPath:], m.back.path)
	}
}

// Response returns the answer to the request m, ready for [Agent.Send].
func (m *Message) Response(status Status, data []byte) *Message {
	r := *m
	r.Method, r.Status, r.Data, r.Segmented = m.Method.response(), status, data, false
	if m.Class == ClassSubnetAdmin {
		r.Key = 0 // a key proves who asks, and is not sent back
	}
	return &r
}
