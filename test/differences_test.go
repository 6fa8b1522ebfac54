//go:build linux

package test

import "regexp"

// incidental fields hold a number that firmware gave out, an address, a random value or a
// size that the application chose. Of them, only whether they are set must agree.
var incidental = regexp.MustCompile(`(^|\.)(pas|klm_pas_mtt|dbr_addr|start_addr|len|mkey_index|pd|uar|uar_page|cqn|cqn_snd|cqn_rcv|` +
	`qpn|remote_qpn|eq_number|c_eqn_or_apu_element|counter_set_id|udp_sport|rgid_rip|rmac_\w+|source_mac_\w+|mac_addr_\w+|` +
	`current_uc_mac_address|source_l3_address|sw_owner_id|log_(cq|sq|rq)_size|input_num_entries|allowed_list_size|` +
	`transport_domain|tisn|tis_num_0|sqn|rqn|rqtn|rq_num|rq_vhca|inline_rqn|indirect_table|tirn|table_id|group_id|destination_id|log_wq_sz)$`)

// arbitrary fields are incidental ones that can also be 0.
var arbitrary = regexp.MustCompile(`(^|\.)(mkey_7_0|next_rcv_psn|next_send_psn|user_index|src_addr_index|roce_address_index|(start_|end_)?flow_index)$`)

// difference is a way in which our commands depart from Linux's on purpose.
type difference struct {
	fields        string // a pattern for "KIND FIELD", or for the KIND of a command that only we send
	file, comment string // where the code says why, and words from there
}

var differences = []difference{
	{`SET_HCA_CAP/0 capability.log_max_qp`, "pkg/hca/caps.go", "Linux now asks for 18, which pins more"},
	{`SET_DRIVER_VERSION/0 driver_version`, "pkg/hca/bringup.go", "system, driver, version"},
	{`CREATE_EQ/0 event_bitmask`, "pkg/hca/events.go", "Linux splits the second in three"},
	{`CREATE_EQ/0 eq_context_entry.log_eq_size`, "pkg/hca/event_queue.go", "ample because an overrun is fatal"},
	{`CREATE_(EQ|CQ|QP)/\S+ \w+\.(log_page_size|page_offset)`, "pkg/hca/buffer.go", "unlike Linux we need no offset into the first page"},
	{`MODIFY_NIC_VPORT_CONTEXT/0 field_select.disable_mc_local_lb`, "pkg/hca/link.go", "for multicast as well"},
	{`CREATE_MKEY/0 (memory_key_mkey_entry.(log_page_size|translations_octword_size)|translations_octword_actual_size)`,
		"pkg/hca/region.go", "a few large pages describe it"},
	{`CREATE_MKEY/0 memory_key_mkey_entry.umr_en`, "pkg/hca/region.go", "Linux lets work requests rewrite every key"},
	{`CREATE_QP/0/\w+ qpc.srqn_rmpn_xrqn`, "pkg/qp/commands.go", "leaves out the spare XRC domain and shared queue"},
	{`RST2INIT_QP/0/RC qpc.rwe`, "pkg/qp/commands.go", "We give all remote rights with the path"},
	{`INIT2RTR_QP/0/RC qpc.atomic_mode`, "pkg/qp/rc.go", "We allow those that we use"},
	{`INIT2RTR_QP/0/RC qpc.primary_address_path.(tclass|ecn)`, "pkg/port/config.go", "Linux leaves that bit to the application"},
	{`CREATE_(SQ|RQ)/0 ctx.wq.(log_wq_pg_sz|page_offset)`, "pkg/hca/buffer.go", "choose the size of pages freely"},
	{`CREATE_RQ/0 ctx.counter_set_id`, "pkg/qp/ethernet_receive.go", "named at once, as by mlx5e_create_rq and DPDK"},
	{`CREATE_FLOW_TABLE/0 flow_table_context.table_miss_(action|id)`, "pkg/eth/table.go", "Linux names a table for misses"},
}
