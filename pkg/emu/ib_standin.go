package emu

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"

	"github.com/mlx5/mlx5/pkg/wire"
)

// The stand-in is a switch with a subnet manager in it, and has the card with LID n
// on port n. It exists nowhere: each card plays its part towards its own driver,
// from a list of the network's members that they share.
const (
	standInLID   = firstMulticast - 1
	standInGUID  = 0x0200000000000001
	standInPorts = 254
)

type standIn struct {
	roster
	lid      uint16
	guid     uint64
	managing bool // a real subnet manager runs on our card
}

func joinStandIn(config Config, guid uint64) (*standIn, error) {
	s := &standIn{roster: cmp.Or(config.LAN, NewLAN()), guid: guid}
	if config.Dir != "" {
		s.roster = folderRoster(config.Dir)
	}
	err := fs.ErrExist
	for s.lid < standInLID-1 && errors.Is(err, fs.ErrExist) {
		s.lid++
		err = s.claim(s.lid, guid)
	}
	if err != nil {
		return nil, fmt.Errorf("emu: taking a LID: %w", err)
	}
	return s, nil
}

// announce tells cards that join later whether to wait for a subnet manager on ours.
func (s *standIn) announce(managing bool) {
	if managing && !s.managing {
		s.managing = s.claim(realManager, s.guid) == nil
	} else if !managing && s.managing {
		s.managing = s.release(realManager) != nil
	}
}

func (s *standIn) leave() error {
	s.announce(false)
	return s.release(s.lid)
}

func activate(info *attribute, lid uint16) {
	portLID.Set(info[:], uint64(lid))
	portSMLID.Set(info[:], standInLID)
	portState.Set(info[:], portActive)
}

// passStandIn takes a MAD that is leaving the card through the switch. It reports
// false if the MAD should go on as it is.
func (c *Card) passStandIn(p *wire.InfiniBand, original *datagram) bool {
	s, m := c.ib.standIn, new(*original)
	directed, hops := m[madClass] == classDirected, m[madHopCount]
	switch {
	case directed && m.returning(), !directed && p.LRH.DLID != standInLID:
		return false
	case directed && (m[madHopPointer] != 1 || hops > 2):
		return true
	case directed && hops == 2:
		m[madHopPointer], m[madReturnPath+1], p.Payload = 2, byte(s.lid), m[:]
		if c.frame = appendInfiniBand(c.frame[:0], p); uint16(m[madInitialPath+2]) == s.lid {
			c.inbox.push(c.frame, looped)
		} else {
			c.transmit(c.frame)
		}
		return true
	case m[madClass] == classAdministration && m[madMethod]&methodResponse == 0 && m[rmppFlags]&rmppActive == 0:
		s.answerAdministration(m)
	case !m.asks():
		return true
	case m[madClass] == classPerformance:
		answerCounters(m, traffic{}, traffic{})
	default:
		m[madReturnPath+1] = byte(s.lid)
		s.answerSubnet(m)
	}
	c.frame = appendInfiniBand(c.frame[:0], answerTo(p, m))
	c.inbox.push(c.frame, looped)
	return true
}

// lastHop reports whether a directed MAD, which every card hears, leaves the switch by our port.
func (s *standIn) lastHop(m *datagram) bool {
	switch {
	case m[madHopCount] != 2:
		return true // from the stand-in itself, or from a real subnet manager
	case m.returning():
		m[madHopPointer] = 1
		return uint16(m[madReturnPath+1]) == s.lid
	}
	return uint16(m[madInitialPath+2]) == s.lid
}

func (s *standIn) answerSubnet(m *datagram) {
	data, kind, modifier := m.data(), m.attribute(), m.modifier()
	*data = attribute{}
	switch {
	case m[madMethod] != methodGet || m[madClass]&^0x80 != classSubnet:
		m.respond(statusUnsupported)
		return
	case kind == attributeNodeInfo:
		*data = newNodeInfo(typeSwitch, standInPorts, standInGUID)
		nodeLocalPort.Set(data[:], uint64(min(s.lid, standInPorts)))
	case kind == attributeDescription:
		copy(data[:], "emulated switch")
	case kind == attributeSwitchInfo:
		be.PutUint64(data[:], firstMulticast<<48|standInLID) // the size of the forwarding table, and its top
	case kind == attributeSMInfo:
		const master = 3
		be.PutUint64(data[:], standInGUID)
		data[20] = master
	case kind == attributePortInfo && modifier <= standInPorts:
		*data = newPortInfo()
		if activate(data, standInLID); modifier != 0 && s.members()[uint16(modifier)] == 0 {
			portState.Set(data[:], portDown)
			portPhysical.Set(data[:], physicalPolling)
		}
	case kind == attributeForwarding:
		for i := range data {
			if lid := 64*uint64(modifier) + uint64(i); lid != standInLID {
				data[i] = byte(min(lid, 0xff))
			}
		}
	default:
		m.respond(statusUnsupported)
		return
	}
	m.respond(0)
}

// Offsets in a MAD of subnet administration and in its path record (Linux's core/sa_query.c).
const (
	rmppHeader, rmppFlags, rmppActive = 24, 26, 1
	adminRecordSize, adminMask        = 44, 48
	adminData                         = 56

	pathDGID, pathSGID, pathDLID, pathSLID, pathTail, pathSize = 8, 24, 40, 42, 49, 64
)

// answerAdministration answers a query for the path between two ports.
func (s *standIn) answerAdministration(m *datagram) {
	const noRecords, tooFewComponents = 3 << 8, 6 << 8
	table := m[madMethod] == methodGetTable
	if m.attribute() != attributePath || !table && m[madMethod] != methodGet {
		m.respond(statusUnsupported)
		return
	}
	record, mask, members := m[adminData:][:pathSize], be.Uint64(m[adminMask:]), s.members()
	delete(members, realManager)
	members[standInLID] = standInGUID
	var status uint16
	for bit, end := range []struct{ gid, lid []byte }{{record[pathDGID:], record[pathDLID:]}, {record[pathSGID:], record[pathSLID:]}} {
		byGID, byLID := mask>>(2+bit)&1 != 0, mask>>(4+bit)&1 != 0
		found := false
		for lid, guid := range members {
			if found = (byGID || byLID) && (!byGID || be.Uint64(end.gid[8:]) == guid) && (!byLID || be.Uint16(end.lid) == lid); found {
				be.PutUint16(end.lid, lid)
				be.PutUint64(end.gid, defaultPrefix)
				be.PutUint64(end.gid[8:], guid)
				break
			}
		}
		if !byGID && !byLID {
			status = tooFewComponents
		} else if !found {
			status = max(status, noRecords)
		}
	}
	// Reversible, the default partition, level 0, exactly 4096 bytes, 100 Gb/s and 4 ms.
	copy(record[pathTail:], []byte{0x80, 0xff, 0xff, 0, 0, 0x80 | 5, 0x80 | 16, 0x80 | 10})
	be.PutUint16(m[adminRecordSize:], pathSize/8)
	if table && status == 0 { // RMPP version 1: data, the first and last segment, and its length
		copy(m[rmppHeader:], []byte{1, 1, rmppActive | 2 | 4, 0, 0, 0, 0, 1, 0, 0, 0, adminData - rmppHeader - 12 + pathSize})
	}
	m.respond(status)
}
