package mad

import "fmt"

// Class is a management class.
type Class uint8

// Management classes, from Linux's include/rdma/ib_mad.h.
const (
	ClassSubnet         Class = 0x01 // subnet management, routed by LID
	ClassSubnetDirected Class = 0x81 // the same along a directed route
	ClassSubnetAdmin    Class = 0x03
	ClassPerformance    Class = 0x04
	ClassDevice         Class = 0x06
	ClassConnection     Class = 0x07
	ClassDeviceAdmin    Class = 0x10
	ClassBootInfo       Class = 0x12

	// Vendor classes in this range carry an OUI and may use RMPP.
	ClassVendorFirst Class = 0x30
	ClassVendorLast  Class = 0x4f
)

// IsSubnetManagement reports whether MADs of the class travel on QP0.
func (c Class) IsSubnetManagement() bool { return c == ClassSubnet || c == ClassSubnetDirected }

func (c Class) hasOUI() bool { return c >= ClassVendorFirst && c <= ClassVendorLast }

func (c Class) hasRMPP() bool {
	return c == ClassSubnetAdmin || c == ClassDevice || c == ClassDeviceAdmin || c == ClassBootInfo || c.hasOUI()
}

// data returns where the class keeps its data in a MAD.
func (c Class) data() (from, to int) {
	switch {
	case c.IsSubnetManagement():
		return 64, 128
	case c == ClassSubnetAdmin:
		return 56, Size
	case c.hasOUI():
		return 40, Size
	case c == ClassPerformance || c.hasRMPP():
		return 64, Size
	}
	return headerSize, Size
}

// version is the class version that today's peers speak.
func (c Class) version() uint8 {
	if c == ClassSubnetAdmin || c == ClassConnection {
		return 2
	}
	return 1
}

// Method is what a MAD asks for or answers.
type Method uint8

// Methods. The last four belong to subnet administration.
const (
	MethodGet          Method = 0x01
	MethodSet          Method = 0x02
	MethodSend         Method = 0x03
	MethodTrap         Method = 0x05
	MethodReport       Method = 0x06
	MethodTrapRepress  Method = 0x07
	MethodGetResp      Method = 0x81
	MethodGetTable     Method = 0x12
	MethodGetTableResp Method = 0x92
	MethodGetMulti     Method = 0x14
	MethodDelete       Method = 0x15

	responseBit Method = 0x80
)

// IsResponse reports whether the method answers a request.
func (m Method) IsResponse() bool { return m&responseBit != 0 || m == MethodTrapRepress }

func (m Method) response() Method {
	switch m {
	case MethodSet:
		return MethodGetResp
	case MethodTrap:
		return MethodTrapRepress
	}
	return m | responseBit
}

// Status is the outcome that a response reports. Its high byte belongs to the class.
type Status uint16

// Statuses common to all classes. Busy and Redirect are flags; the others are codes.
const (
	StatusBusy                 Status = 0x0001
	StatusRedirect             Status = 0x0002
	StatusBadVersion           Status = 0x0004
	StatusUnsupportedMethod    Status = 0x0008
	StatusUnsupportedAttribute Status = 0x000c
	StatusInvalidValue         Status = 0x001c
)

// Statuses of subnet administration, from rdma-core's libibumad/umad_sa.h.
const (
	StatusNoResources Status = (iota + 1) << 8
	StatusInvalidRequest
	StatusNoRecords
	StatusTooManyRecords
	StatusInvalidGID
	StatusInsufficientComponents
	StatusDenied
)

var statusText = map[Status]string{
	StatusBusy:                   "busy",
	StatusRedirect:               "redirected",
	StatusBadVersion:             "unsupported class version",
	StatusUnsupportedMethod:      "unsupported method",
	StatusUnsupportedAttribute:   "unsupported attribute",
	StatusInvalidValue:           "invalid value in the attribute or its modifier",
	StatusNoResources:            "the subnet administrator lacks the resources to answer",
	StatusInvalidRequest:         "invalid request",
	StatusNoRecords:              "no such record",
	StatusTooManyRecords:         "more than one record matches",
	StatusInvalidGID:             "invalid GID",
	StatusInsufficientComponents: "too few fields given",
	StatusDenied:                 "request denied",
}

// StatusError is a response that reports a failure.
type StatusError struct {
	Class  Class
	Status Status
}

func (e StatusError) Error() string {
	text, known := statusText[e.Status]
	if !known || e.Status > 0xff && e.Class != ClassSubnetAdmin {
		text = "refused"
	}
	return fmt.Sprintf("%s (status %#04x)", text, uint16(e.Status))
}

// AttributeID names an attribute within a class.
type AttributeID uint16
