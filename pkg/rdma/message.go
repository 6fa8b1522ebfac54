package rdma

import (
	"net/netip"
	"slices"

	"github.com/mlx5/mlx5/pkg/mad"
)

// The kinds of message, which are their attribute ids in Linux's include/rdma/ib_cm.h.
const (
	kindREQ     mad.AttributeID = 0x10 + iota // request
	kindMRA                                   // received, but the answer will take time
	kindREJ                                   // reject
	kindREP                                   // reply
	kindRTU                                   // ready to use
	kindDREQ                                  // disconnect request
	kindDREP                                  // disconnect reply
	kindSIDRREQ                               // which datagram queue pair has this service?
	kindSIDRREP

	attributeClassPortInfo mad.AttributeID = 0x01
)

// What an MRA or a REJ answers.
const (
	aboutREQ uint8 = iota
	aboutREP
	aboutOther
)

// The most private data in each message.
const (
	MaxDialData   = 56
	MaxAcceptData = 196
	MaxRejectData = 148
)

const (
	messageSize  = 232
	classVersion = 2

	// tcpPortSpace is the service id of port 0 for reliable connections (RDMA_PS_TCP).
	tcpPortSpace    = 0x0106 << 16
	sidrUnsupported = 1
)

// message holds the fields of any kind of message. Local and remote are as its sender sees them.
// Times are codes for 4.096 µs << code.
type message struct {
	kind              mad.AttributeID
	tid               mad.TID
	localID, remoteID uint32
	data              []byte // private; a received message has it padded with zeros

	// REQ and REP
	guid                           uint64
	qpn                            uint32 // in a DREQ, the receiver's
	psn                            uint32 // at which the receiver is to start sending
	responderReads, initiatorReads uint8
	notReadyRetries, srq           uint8
	flowControl                    uint8

	// REQ
	service                     uint64
	transport                   uint8 // 0 is RC
	remoteTimeout, localTimeout uint8 // for each side's answers to these messages
	messageRetries, retries     uint8
	partition                   uint16
	mtu                         uint8 // 128 << mtu bytes
	localLID, remoteLID         uint16
	localGID, remoteGID         [16]byte
	flowLabel                   uint32
	rate, trafficClass          uint8
	hopLimit, serviceLevel      uint8
	subnetLocal, ackTimeout     uint8
	ip                          ipHeader

	// MRA, REJ and SIDR_REP
	about, serviceTimeout uint8
	reason                Reason
	infoLength, status    uint8
}

// ipHeader opens a REQ's private data: struct cma_hdr in Linux's infiniband/core/cma_priv.h and cma.c.
type ipHeader struct {
	version, family     uint8 // 0, and 4 or 6
	sourcePort          uint16
	source, destination [16]byte // IPv4 in the last four bytes, after zeros
}

func newIPHeader(from, to Addr) ipHeader {
	h := ipHeader{family: 6, sourcePort: from.Port, source: from.IP.As16(), destination: to.IP.As16()}
	if from.IP.Is4() {
		h.family = 4
		clear(h.source[:12])
		clear(h.destination[:12])
	}
	return h
}

func gidAddr(gid [16]byte) netip.Addr {
	if gid == [16]byte{} {
		return netip.Addr{}
	}
	return netip.AddrFrom16(gid).Unmap()
}

// fields is the layout, from Linux's include/rdma/ibta_vol1_c12.h. It reports whether the kind is known.
func (m *message) fields(c codec) bool {
	number(c, &m.localID, 0, 0, 32)
	if m.kind != kindREQ && m.kind < kindSIDRREQ {
		number(c, &m.remoteID, 4, 0, 32)
	}
	switch m.kind {
	case kindREQ:
		m.requestFields(c)
	case kindMRA:
		number(c, &m.about, 8, 0, 2)
		number(c, &m.serviceTimeout, 9, 0, 5)
	case kindREJ:
		number(c, &m.about, 8, 0, 2)
		number(c, &m.infoLength, 9, 0, 7)
		number(c, &m.reason, 10, 0, 16)
		number(c, &m.guid, 12, 0, 64) // the additional information of a timeout
		c.rest(&m.data, 84)
	case kindREP:
		number(c, &m.qpn, 12, 0, 24)
		number(c, &m.psn, 20, 0, 24)
		number(c, &m.responderReads, 24, 0, 8)
		number(c, &m.initiatorReads, 25, 0, 8)
		number(c, &m.flowControl, 26, 7, 1)
		number(c, &m.notReadyRetries, 27, 0, 3)
		number(c, &m.srq, 27, 3, 1)
		number(c, &m.guid, 28, 0, 64)
		c.rest(&m.data, 36)
	case kindDREQ:
		number(c, &m.qpn, 8, 0, 24)
	case kindSIDRREQ:
		number(c, &m.service, 8, 0, 64)
	case kindSIDRREP:
		number(c, &m.status, 4, 0, 8)
		number(c, &m.service, 12, 0, 64)
	case kindRTU, kindDREP:
	default:
		return false
	}
	return true
}

func (m *message) requestFields(c codec) {
	number(c, &m.service, 8, 0, 64)
	number(c, &m.guid, 16, 0, 64)
	number(c, &m.qpn, 32, 0, 24)
	number(c, &m.responderReads, 35, 0, 8)
	number(c, &m.initiatorReads, 39, 0, 8)
	number(c, &m.remoteTimeout, 43, 0, 5)
	number(c, &m.transport, 43, 5, 2)
	number(c, &m.flowControl, 43, 7, 1)
	number(c, &m.psn, 44, 0, 24)
	number(c, &m.localTimeout, 47, 0, 5)
	number(c, &m.retries, 47, 5, 3)
	number(c, &m.partition, 48, 0, 16)
	number(c, &m.mtu, 50, 0, 4)
	number(c, &m.notReadyRetries, 50, 5, 3)
	number(c, &m.messageRetries, 51, 0, 4)
	number(c, &m.srq, 51, 4, 1)
	number(c, &m.localLID, 52, 0, 16)
	number(c, &m.remoteLID, 54, 0, 16)
	c.gid(&m.localGID, 56)
	c.gid(&m.remoteGID, 72)
	number(c, &m.flowLabel, 88, 0, 20)
	number(c, &m.rate, 91, 2, 6)
	number(c, &m.trafficClass, 92, 0, 8)
	number(c, &m.hopLimit, 93, 0, 8)
	number(c, &m.serviceLevel, 94, 0, 4)
	number(c, &m.subnetLocal, 94, 4, 1)
	number(c, &m.ackTimeout, 95, 0, 5)

	number(c, &m.ip.version, 140, 0, 8)
	number(c, &m.ip.family, 141, 0, 4)
	number(c, &m.ip.sourcePort, 142, 0, 16)
	c.gid(&m.ip.source, 144)
	c.gid(&m.ip.destination, 160)
	c.rest(&m.data, 176)
}

// parse reads a message, or returns nil for one that is none of ours.
func parse(datagram *mad.Message) *message {
	m := &message{kind: datagram.Attribute, tid: datagram.TID}
	if datagram.Method != mad.MethodSend || len(datagram.Data) != messageSize || !m.fields(codec{b: datagram.Data}) {
		return nil
	}
	return m
}

func (m *message) datagram(to mad.Addr) *mad.Message {
	c := codec{b: make([]byte, messageSize), writing: true}
	m.fields(c)
	return &mad.Message{Addr: to, Class: mad.ClassConnection, Method: mad.MethodSend, TID: m.tid, Attribute: m.kind, Data: c.b}
}

// answer starts the message that answers m without knowing its connection.
func (m *message) answer(kind mad.AttributeID) *message {
	return &message{kind: kind, tid: m.tid, localID: m.remoteID, remoteID: m.localID}
}

func (m *message) refusal(reason Reason) *message {
	rej := m.answer(kindREJ)
	if rej.reason = reason; m.kind == kindREP {
		rej.about = aboutREP
	}
	return rej
}

// codec moves fields to or from a message's bytes, so that one layout serves both ways.
type codec struct {
	b       []byte
	writing bool
}

// number moves a field that starts at a bit, counted from the top, of a byte.
func number[T ~uint8 | ~uint16 | ~uint32 | ~uint64](c codec, v *T, offset, bit, width int) {
	b := c.b[offset:][:(bit+width+7)/8]
	shift := 8*len(b) - bit - width
	var word uint64
	for _, octet := range b {
		word = word<<8 | uint64(octet)
	}
	mask := uint64(1)<<width - 1
	if !c.writing {
		*v = T(word >> shift & mask)
		return
	}
	word |= uint64(*v) & mask << shift
	for i := range b {
		b[len(b)-1-i] = byte(word >> (8 * i))
	}
}

func (c codec) gid(v *[16]byte, offset int) {
	if c.writing {
		copy(c.b[offset:], v[:])
	} else {
		copy(v[:], c.b[offset:])
	}
}

func (c codec) rest(v *[]byte, offset int) {
	if c.writing {
		copy(c.b[offset:], *v)
	} else {
		*v = slices.Clone(c.b[offset:])
	}
}
