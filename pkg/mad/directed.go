package mad

// The end of a directed route has its own share of the forwarding rules (C14-9
// and C14-13 of the InfiniBand specification, as in Linux's core/smi.c). A
// transport on a real QP0 applies them with Depart and Arrive.

// Disposition says where a directed MAD goes next.
type Disposition uint8

// Dispositions.
const (
	Discard Disposition = iota // the route is inconsistent, or leads through this adapter
	Local                      // it is for this node
	Forward                    // it goes out on the cable
)

// Depart advances a directed MAD that is about to leave an adapter by a port.
func (m *MAD) Depart(port uint8) Disposition {
	pointer, count := m[offHopPointer], m[offHopCount]
	switch {
	case count > MaxHops:
		return Discard
	case count == 0:
		return Local
	case !m.returning() && pointer == 0 && m[offInitialPath+1] == port:
		m[offHopPointer] = 1
		return Forward
	case m.returning() && pointer == count+1 && m[offReturnPath+int(count)] == port:
		m[offHopPointer] = count
		return Forward
	}
	return Discard
}

// Arrive advances a directed MAD that has come in by a port of an adapter.
func (m *MAD) Arrive(port uint8) Disposition {
	pointer, count := m[offHopPointer], m[offHopCount]
	atEnd := func(lid int) bool { return LID(be.Uint16(m[lid:])) == PermissiveLID }
	switch {
	case count > MaxHops:
		return Discard
	case !m.returning() && pointer == count && atEnd(offDirectedLID+2):
		if count > 0 {
			m[offReturnPath+int(count)] = port
		}
		m[offHopPointer]++
		return Local
	case m.returning() && pointer == 1 && atEnd(offDirectedLID):
		m[offHopPointer] = 0
		return Local
	case !m.returning() && pointer == count+1, m.returning() && pointer == 0:
		return Local // the last stretch was routed by LID
	}
	return Discard
}

// TurnBack marks a directed MAD as being on its way back. Firmware leaves that
// to the driver in the answers it gives through MAD_IFC.
func (m *MAD) TurnBack() { m[offStatus] |= directionBit >> 8 }

func (m *MAD) returning() bool { return m[offStatus]&(directionBit>>8) != 0 }
