package mad

import (
	"bytes"
	"fmt"
	"net/netip"
	"os"
	"reflect"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/mlx5/mlx5/internal/carddata"
)

type span struct{ first, width int }

// libibmad reads the table that test/run fabric makes from the library itself.
func libibmad(t *testing.T) map[string]span {
	t.Helper()
	text, err := os.ReadFile("testdata/libibmad-fields.txt")
	if err != nil {
		t.Fatal(err)
	}
	table := map[string]span{}
	for line := range strings.Lines(string(text)) {
		var (
			name string
			s    span
		)
		if _, err := fmt.Sscan(line, &name, &s.first, &s.width); err != nil {
			t.Fatal(err)
		}
		table[strings.TrimSuffix(strings.TrimPrefix(name, "IB_"), "_F")] = s
	}
	return table
}

// changed returns the bits in which a and b differ.
func changed(a, b []byte) (s span) {
	for bit := 8*len(a) - 1; bit >= 0; bit-- {
		if (a[bit/8]^b[bit/8])&(0x80>>(bit%8)) != 0 {
			s = span{bit, s.width + 1}
		}
	}
	return s
}

func leaves(v reflect.Value) (fields []reflect.Value) {
	if v.Kind() != reflect.Struct || v.Type() == reflect.TypeFor[netip.Addr]() {
		return []reflect.Value{v}
	}
	for _, field := range v.Fields() {
		fields = append(fields, leaves(field)...)
	}
	return fields
}

func setOnes(v reflect.Value) {
	switch ones := bytes.Repeat([]byte{0xff}, 64); v.Kind() {
	case reflect.Bool:
		v.SetBool(true)
	case reflect.String:
		v.SetString(string(ones))
	case reflect.Struct:
		v.Set(reflect.ValueOf(netip.AddrFrom16([16]byte(ones))))
	case reflect.Array:
		for i := range v.Len() {
			setOnes(v.Index(i))
		}
	default:
		v.SetUint(^uint64(0) >> (64 - v.Type().Bits()))
	}
}

func fresh(like Attribute) (Attribute, reflect.Value) {
	v := reflect.New(reflect.TypeOf(like).Elem())
	return v.Interface().(Attribute), v.Elem()
}

func TestAttributesAgreeWithLibibmad(t *testing.T) {
	const (
		nodeInfo = "CLASS TYPE NPORTS SYSTEM_GUID GUID PORT_GUID PARTITION_CAP DEVID REVISION LOCAL_PORT VENDORID"
		errors   = "ERR_SYM LINK_RECOVERS LINK_DOWNED ERR_RCV ERR_PHYSRCV ERR_SWITCH_REL XMT_DISCARDS ERR_XMTCONSTR ERR_RCVCONSTR"
		traffic  = "XMT_BYTES RCV_BYTES XMT_PKTS RCV_PKTS"
	)
	table, checked := libibmad(t), 0
	// libibmad's constants, in the order of each struct's fields. It has none for a
	// dash; test/run fabric compares those records with saquery's. Its QP1Dropped lies on
	// top of VL15Dropped, whereas its own iba_types.h has it where we do.
	for _, c := range []struct {
		attribute     Attribute
		prefix, names string
	}{
		{new(NodeDescription), "NODE_", "DESC"},
		{new(ForwardingBlock), "LINEAR_", "FORW_TBL"},
		{new(MulticastBlock), "MULTICAST_", "FORW_TBL"},
		{new(NodeInfo), "NODE_", "BASE_VERS " + strings.Replace(nodeInfo, "CLASS", "CLASS_VERS", 1)},
		{new(NodeRecord), "SA_NR_", "LID BASEVER " + strings.Replace(nodeInfo, "CLASS", "CLASSVER", 1) + " NODEDESC"},
		{new(SwitchInfo), "SW_", `LINEAR_FDB_CAP RANDOM_FDB_CAP MCAST_FDB_CAP LINEAR_FDB_TOP DEF_PORT DEF_MCAST_PRIM
			DEF_MCAST_NOT_PRIM LIFE_TIME STATE_CHANGE OPT_SLTOVL_MAPPING LIDS_PER_PORT PARTITION_ENFORCE_CAP
			PARTITION_ENF_INB PARTITION_ENF_OUTB FILTER_RAW_INB FILTER_RAW_OUTB ENHANCED_PORT0 MCAST_FDB_TOP`},
		{new(PortInfo), "PORT_", `MKEY GID_PREFIX LID SMLID CAPMASK DIAG MKEY_LEASE LOCAL_PORT LINK_WIDTH_ENABLED
			LINK_WIDTH_SUPPORTED LINK_WIDTH_ACTIVE LINK_SPEED_SUPPORTED STATE PHYS_STATE LINK_DOWN_DEF MKEY_PROT_BITS LMC
			LINK_SPEED_ACTIVE LINK_SPEED_ENABLED NEIGHBOR_MTU SMSL VL_CAP INIT_TYPE VL_HIGH_LIMIT VL_ARBITRATION_HIGH_CAP
			VL_ARBITRATION_LOW_CAP INIT_TYPE_REPLY MTU_CAP VL_STALL_COUNT HOQ_LIFE OPER_VLS PART_EN_INB PART_EN_OUTB
			FILTER_RAW_INB FILTER_RAW_OUTB MKEY_VIOL PKEY_VIOL QKEY_VIOL GUID_CAP CLIENT_REREG MCAST_PKEY_SUPR_ENAB
			SUBN_TIMEOUT RESP_TIME_VAL LOCAL_PHYS_ERR OVERRUN_ERR MAX_CREDIT_HINT - - - LINK_ROUND_TRIP CAPMASK2
			LINK_SPEED_EXT_ACTIVE LINK_SPEED_EXT_SUPPORTED LINK_SPEED_EXT_ENABLED`},
		{new(MellanoxPortInfo), "MLNX_EXT_PORT_", "STATE_CHG_ENABLE LINK_SPEED_SUPPORTED LINK_SPEED_ENABLED LINK_SPEED_ACTIVE"},
		{new(SMInfo), "SMINFO_", "GUID KEY ACT PRIO STATE"},
		{new(PathRecord), "SA_PR_", "- DGID SGID DLID SLID - - - - - NPATH - - SL - - - - - - -"},
		{new(MulticastMember), "SA_MCM_", "MGID PORTGID QKEY MLID - MTU TCLASS PKEY - RATE - - SL FLOW_LABEL - - JOIN_STATE PROXY_JOIN"},
		{new(ClassPortInfo), "CPI_", `BASEVER CLASSVER CAPMASK CAPMASK2 RESP_TIME_VALUE REDIRECT_GID REDIRECT_TC REDIRECT_SL
			REDIRECT_FL REDIRECT_LID REDIRECT_PKEY REDIRECT_QP REDIRECT_QKEY TRAP_GID TRAP_TC TRAP_SL TRAP_FL TRAP_LID
			TRAP_PKEY TRAP_HL TRAP_QP TRAP_QKEY`},
		{new(PortCounters), "PC_", "PORT_SELECT COUNTER_SELECT " + errors + " COUNTER_SELECT2 ERR_LOCALINTEG ERR_EXCESS_OVR - VL15_DROPPED " + traffic + " XMT_WAIT"},
		{new(ExtendedCounters), "PC_EXT_", "PORT_SELECT COUNTER_SELECT COUNTER_SELECT2 " + traffic + " XMT_UPKTS RCV_UPKTS XMT_MPKTS RCV_MPKTS " +
			errors + " ERR_LOCALINTEG ERR_EXCESS_OVR VL15_DROPPED XMT_WAIT QP1_DROP"},
	} {
		names, zeros := strings.Fields(c.names), Marshal(c.attribute)
		if _, v := fresh(c.attribute); len(leaves(v)) != len(names) {
			t.Fatalf("%T has %d fields, and %d are named", c.attribute, len(leaves(v)), len(names))
		}
		for i, name := range names {
			if name == "-" {
				continue
			}
			a, v := fresh(c.attribute)
			setOnes(leaves(v)[i])
			if got, want := changed(Marshal(a), zeros), table[c.prefix+name]; got != want || want.width == 0 {
				t.Errorf("%T: %s%s is at %+v, and in libibmad at %+v", a, c.prefix, name, got, want)
			}
			checked++
		}
	}
	t.Logf("%d fields compared", checked)
}

func TestHeadersAgreeWithLibibmad(t *testing.T) {
	table := libibmad(t)
	for name, offset := range map[string]int{
		"MAD_BASEVER": offBaseVersion, "MAD_MGMTCLASS": offClass, "MAD_CLASSVER": offClassVersion, "MAD_RESPONSE": offMethod,
		"MAD_STATUS": offStatus, "MAD_TRID": offTID, "MAD_ATTRID": offAttribute, "MAD_ATTRMOD": offModifier, "MAD_MKEY": offMKey,
		"DRSMP_DIRECTION": offStatus, "DRSMP_HOPPTR": offHopPointer, "DRSMP_HOPCNT": offHopCount, "DRSMP_DRSLID": offDirectedLID,
		"DRSMP_DRDLID": offDirectedLID + 2, "DRSMP_PATH": offInitialPath, "DRSMP_RPATH": offReturnPath,
		"SA_MKEY": offSMKey, "SA_ATTROFFS": offRecordSize, "SA_COMPMASK": offMask, "VEND2_OUI": offOUI + 1,
		"SA_RMPP_VERS": offRMPPVersion, "SA_RMPP_TYPE": offRMPPKind, "SA_RMPP_RESP": offRMPPFlags, "SA_RMPP_STATUS": offRMPPStatus,
		"SA_RMPP_SEGNUM": offRMPPSegment, "SA_RMPP_LEN": offRMPPLength,
	} {
		if want := table[name]; want.first != 8*offset || want.width == 0 {
			t.Errorf("%s is at byte %d, and in libibmad at %+v", name, offset, want)
		}
	}
	for name, class := range map[string]Class{"SA_DATA": ClassSubnetAdmin, "GS_DATA": ClassPerformance, "VEND2_DATA": ClassVendorFirst} {
		if from, to := class.data(); table[name] != (span{8 * from, 8 * (to - from)}) {
			t.Errorf("%s is bytes %d to %d, and in libibmad %+v", name, from, to, table[name])
		}
	}
}

func TestAttributesSurviveTheWire(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		like := rapid.SampledFrom(attributes).Draw(t, "attribute")
		size := like.describe().size
		wire := rapid.SliceOfN(rapid.Byte(), size, size).Draw(t, "bytes")
		first, _ := fresh(like)
		second, _ := fresh(like)
		if Unmarshal(wire[:size-1], first) == nil {
			t.Fatalf("%T was read from too few bytes", like)
		}
		if Unmarshal(wire, first) != nil || Unmarshal(Marshal(first), second) != nil || !reflect.DeepEqual(first, second) {
			t.Fatalf("%+v became %+v", first, second)
		}
		for i, b := range Marshal(first) {
			if b&^wire[i] != 0 {
				t.Fatalf("%T: byte %d went from %#x to %#x", like, i, wire[i], b)
			}
		}
	})
}

func TestRealPackets(t *testing.T) {
	var file struct {
		Packets []struct {
			Frame  int `json:"frame_number"`
			What   string
			Packet carddata.Hex
		}
	}
	carddata.Load(t, "ib-packets.json", &file)
	messages := map[int]Message{}
	for _, p := range file.Packets {
		if strings.HasPrefix(p.What, "RC ") {
			continue
		}
		d := &Datagram{Addr: Addr{LID: LID(be.Uint16(p.Packet[6:]))}, MAD: MAD(p.Packet[28:])}
		m, err := Parse(d)
		if err != nil {
			t.Fatalf("%s: %v", p.What, err)
		}
		messages[p.Frame] = m
		var again Datagram
		if _, err := m.encode(&again); err != nil {
			t.Fatalf("%s: %v", p.What, err)
		}
		if m.Class == ClassSubnetDirected { // the hop pointer and return path are filled in on the way
			again.MAD[offHopPointer] = d.MAD[offHopPointer]
			copy(again.MAD[offReturnPath:], d.MAD[offReturnPath:])
		}
		if again.MAD != d.MAD {
			t.Errorf("%s:\n got %x\nwant %x", p.What, again.MAD, d.MAD)
		}
	}

	var info SMInfo
	m := messages[2]
	if err := m.Decode(&info); err != nil || m.Status != 0 || m.TID != messages[1].TID || m.Addr.Route.String() != "0,2,3" ||
		info != (SMInfo{GUID: 0x0200000000000001, Activity: 0x923a, State: 3}) {
		t.Errorf("SMInfo: %+v in %+v: %v", info, m, err)
	}
	for frame, attribute := range map[int]AttributeID{7: 0x10, 8: 0x13, 9: 0x14} {
		if m := messages[frame]; m.Class != ClassConnection || m.Method != MethodSend || m.Attribute != attribute || len(m.Data) != 232 {
			t.Errorf("frame %d: %+v", frame, m)
		}
	}
	if got, want := messages[32].Mask, PathByDGID|PathBySGID|PathByTrafficClass|PathByNumPaths|PathByPKey; got != want {
		t.Errorf("mask %#x, want %#x", got, want)
	}
	var path PathRecord
	m = messages[33]
	want := PathRecord{
		DGID: netip.MustParseAddr("fe80::200:0:0:6"), SGID: netip.MustParseAddr("fe80::200:0:0:3"), DLID: 2, SLID: 4, Reversible: true, PKey: 0xffff,
		MTUSelector: Exactly, MTU: 4, RateSelector: Exactly, Rate: 3, LifetimeSelector: Exactly, Lifetime: 0x12,
	}
	if err := m.Decode(&path); err != nil || path != want || m.RecordSize != 64 {
		t.Errorf("path %+v: %v", path, err)
	}
}
