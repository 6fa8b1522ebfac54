// Has stock libibverbs make each kind of Ethernet queue that our driver has, and exits.
// It sends nothing: the Go test compares the firmware commands.
//
//	rawqueues [steer]	with "steer", also flows, which the kernel denies on old firmware
#include <err.h>
#include <infiniband/mlx5dv.h>
#include <stdio.h>

enum { DEPTH = 128, LOG_SPREAD = 9, LOG_STRIDES = 9, LOG_STRIDE_SIZE = 8, KEY_SIZE = 40 };

#define CHECK(x) do { if (!(x)) err(1, "%s", #x); } while (0)

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;

static void compressed_cqs(void)
{
	struct mlx5dv_context offers = {.comp_mask = MLX5DV_CONTEXT_MASK_CQE_COMPRESION};
	CHECK(!mlx5dv_query_device(context, &offers));
	for (int format = 1; format <= MLX5DV_CQE_RES_FORMAT_CSUM_STRIDX; format <<= 1)
		if (offers.cqe_comp_caps.supported_format & format)
			CHECK(mlx5dv_create_cq(context, &(struct ibv_cq_init_attr_ex){.cqe = DEPTH}, &(struct mlx5dv_cq_init_attr){
				.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE, .cqe_comp_res_format = format}));
}

static struct ibv_qp *plain_queues(int flags)
{
	struct ibv_qp_init_attr_ex attr = {
		.qp_type = IBV_QPT_RAW_PACKET, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd, .send_cq = cq, .recv_cq = cq,
		.cap = {.max_send_wr = DEPTH, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1},
	};
	struct ibv_qp *qp;
	CHECK(qp = mlx5dv_create_qp(context, &attr, &(struct mlx5dv_qp_init_attr){
		.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS, .create_flags = flags}));
	return qp;
}

static struct ibv_rwq_ind_table *spread_over_strides(void)
{
	struct ibv_wq_init_attr attr = {.wq_type = IBV_WQT_RQ, .max_wr = 16, .max_sge = 1, .pd = pd, .cq = cq};
	struct ibv_wq *queues[1 << LOG_SPREAD];
	CHECK(queues[0] = mlx5dv_create_wq(context, &attr, &(struct mlx5dv_wq_init_attr){
		.comp_mask = MLX5DV_WQ_INIT_ATTR_MASK_STRIDING_RQ,
		.striding_rq_attrs = {.single_stride_log_num_of_bytes = LOG_STRIDE_SIZE, .single_wqe_log_num_of_strides = LOG_STRIDES}}));
	for (int i = 1; i < 1 << LOG_SPREAD; i++)
		queues[i] = queues[0];
	struct ibv_rwq_ind_table *table;
	CHECK(table = ibv_create_rwq_ind_table(context, &(struct ibv_rwq_ind_table_init_attr){.log_ind_tbl_size = LOG_SPREAD, .ind_tbl = queues}));
	return table;
}

// hash has the key 1, 2, 3 and so on.
static void hash(struct ibv_rwq_ind_table *table, uint64_t fields)
{
	uint8_t key[KEY_SIZE];
	for (int i = 0; i < KEY_SIZE; i++)
		key[i] = i + 1;
	CHECK(ibv_create_qp_ex(context, &(struct ibv_qp_init_attr_ex){
		.qp_type = IBV_QPT_RAW_PACKET, .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH,
		.pd = pd, .rwq_ind_tbl = table, .rx_hash_conf = {IBV_RX_HASH_FUNC_TOEPLITZ, KEY_SIZE, key, fields}}));
}

// steer selects an address that no frame has.
static void steer(struct ibv_qp *qp, int flags)
{
	struct {
		struct ibv_flow_attr attr;
		struct ibv_flow_spec_eth eth;
	} flow = {
		{.size = sizeof flow, .num_of_specs = 1, .port = 1, .flags = flags},
		{.type = IBV_FLOW_SPEC_ETH, .size = sizeof flow.eth, .val.dst_mac = {2, 0xee}, .mask.dst_mac = {0xff, 0xff}},
	};
	CHECK(ibv_create_flow(qp, &flow.attr));
}

int main(int argc, char **argv)
{
	const int ipv4 = IBV_RX_HASH_SRC_IPV4 | IBV_RX_HASH_DST_IPV4, ipv6 = IBV_RX_HASH_SRC_IPV6 | IBV_RX_HASH_DST_IPV6;
	struct ibv_device **devices;
	CHECK((devices = ibv_get_device_list(NULL)) && *devices);
	CHECK(context = ibv_open_device(*devices));
	CHECK(pd = ibv_alloc_pd(context));
	CHECK(cq = ibv_create_cq(context, DEPTH, NULL, NULL, 0));
	compressed_cqs();

	struct ibv_rwq_ind_table *table = spread_over_strides();
	hash(table, ipv4 | IBV_RX_HASH_SRC_PORT_UDP | IBV_RX_HASH_DST_PORT_UDP);
	hash(table, ipv6 | IBV_RX_HASH_SRC_PORT_TCP | IBV_RX_HASH_DST_PORT_TCP);
	hash(table, ipv6);

	plain_queues(MLX5DV_QP_CREATE_TIR_ALLOW_SELF_LOOPBACK_UC);
	struct ibv_qp *qp = plain_queues(0);
	if (argc > 1) {
		steer(qp, 0);
		steer(qp, IBV_FLOW_ATTR_FLAGS_DONT_TRAP);
	}
}
