#include "lanes.h"
#include <stdio.h>
#include <stdlib.h>

void fail(const char *what)
{
	fprintf(stderr, "bench: failed: %s\n", what);
	exit(1);
}

void make_cq(struct lane *l, struct ibv_pd *pd)
{
	if (l->api == EXTENDED) {
		struct ibv_cq_init_attr_ex a = {.cqe = l->cq_entries - 1, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN};
		if (l->options.single_threaded)
			a.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS, a.flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
		MUST(l->cqx = ibv_create_cq_ex(pd->context, &a));
		l->cq = ibv_cq_ex_to_cq(l->cqx);
	} else {
		MUST(l->cq = ibv_create_cq(pd->context, l->cq_entries - 1, NULL, NULL, 0));
	}
	struct mlx5dv_cq raw = {0};
	MUST(!mlx5dv_init_obj(&(struct mlx5dv_obj){.cq = {l->cq, &raw}}, MLX5DV_OBJ_CQ) && raw.cqe_cnt == l->cq_entries);
	l->completions = raw.buf, l->cq_record = raw.dbrec;
}

static struct mlx5dv_qp try_qp(struct lane *l, struct ibv_pd *pd, struct queue *q, uint32_t requests)
{
	const struct shape s = l->shape;
	struct ibv_qp_init_attr_ex a = {
		.qp_type = s.verb == DATAGRAM ? IBV_QPT_UD : IBV_QPT_RC, .send_cq = l->cq, .recv_cq = l->cq, .srq = l->srq,
		.pd = pd, .comp_mask = IBV_QP_INIT_ATTR_PD,
		.cap = {.max_send_wr = requests, .max_recv_wr = l->receive_slots, .max_send_sge = s.spans, .max_recv_sge = 1,
			.max_inline_data = !s.is_inline ? 0 : s.length ?: 256}};
	struct mlx5dv_qp_init_attr dv = {0};
	/* libmlx5 has no verb for masked atomics, but takes a finished WQE. */
	if (s.verb == MASKED_ADD)
		dv.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS, dv.send_ops_flags = MLX5DV_QP_EX_WITH_RAW_WQE;
	if (l->api == EXTENDED) {
		a.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, a.send_ops_flags = IBV_QP_EX_WITH_SEND;
		if (s.verb != DATAGRAM)
			a.send_ops_flags |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ |
					    IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP;
	}
	pretend_next_qpn = q->number;
	MUST(q->qp = l->api == EXTENDED ? mlx5dv_create_qp(pd->context, &a, &dv) : ibv_create_qp_ex(pd->context, &a));
	struct mlx5dv_qp raw = {0};
	MUST(!mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {q->qp, &raw}}, MLX5DV_OBJ_QP));
	return raw;
}

static void make_qp(struct lane *l, struct ibv_pd *pd, struct queue *q, uint32_t *requests)
{
	/* The library sizes the ring for the largest verb that the QP allows. Ask for more until it is as ours. */
	struct mlx5dv_qp raw;
	while ((raw = try_qp(l, pd, q, *requests)).sq.wqe_cnt < l->send_blocks)
		*requests *= 2;
	MUST(raw.sq.wqe_cnt == l->send_blocks && (l->srq || raw.rq.wqe_cnt == l->receive_slots));
	q->user_index = pretend_last_user_index;
	q->sends = raw.sq.buf, q->receives = raw.rq.buf, q->record = raw.dbrec, q->doorbell = raw.bf.reg;
	MUST(q->ids = calloc(l->shape.verb >= RECEIVE ? l->receive_slots : l->send_blocks, sizeof *q->ids));
	if (l->api == EXTENDED)
		q->qpx = ibv_qp_to_qp_ex(q->qp), q->dv = mlx5dv_qp_ex_from_ibv_qp_ex(q->qpx);
	for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr a = {.qp_state = state, .port_num = 1};
		MUST(!ibv_modify_qp(q->qp, &a, IBV_QP_STATE | (state == IBV_QPS_INIT ? IBV_QP_PORT : 0)));
	}
	if (l->srq) {
		struct mlx5dv_srq shared = {0};
		MUST(!mlx5dv_init_obj(&(struct mlx5dv_obj){.srq = {l->srq, &shared}}, MLX5DV_OBJ_SRQ));
		MUST(shared.stride == 32 && shared.tail == l->receive_slots - 1);
		q->receives = shared.buf, q->record = shared.dbrec, q->tail = shared.tail;
	}
}

/* Fills in all of the classic API's requests that does not change from one to the next. */
static void prepare_requests(struct lane *l)
{
	static const enum ibv_wr_opcode opcodes[EMPTY_POLL + 1] = {
		[WRITE] = IBV_WR_RDMA_WRITE, [READ] = IBV_WR_RDMA_READ, [SEND] = IBV_WR_SEND, [DATAGRAM] = IBV_WR_SEND,
		[FETCH_ADD] = IBV_WR_ATOMIC_FETCH_AND_ADD, [COMPARE_SWAP] = IBV_WR_ATOMIC_CMP_AND_SWP};
	const struct shape s = l->shape;
	for (int k = 0; k < s.batch; k++) {
		int last = k == s.batch - 1;
		for (int j = 0; j < s.spans; j++)
			l->sges[k][j] = (struct ibv_sge){.length = s.length, .lkey = l->lkey};
		l->receives[k] = (struct ibv_recv_wr){.next = last ? NULL : &l->receives[k + 1], .sg_list = l->sges[k], .num_sge = 1};
		struct ibv_send_wr *w = &l->sends[k];
		*w = (struct ibv_send_wr){.next = last ? NULL : w + 1, .sg_list = l->sges[k], .num_sge = s.spans, .opcode = opcodes[s.verb],
					  .send_flags = (last ? IBV_SEND_SIGNALED : 0) | (s.is_inline ? IBV_SEND_INLINE : 0)};
		if (s.verb == DATAGRAM)
			w->wr.ud.ah = l->ah, w->wr.ud.remote_qpn = l->peer_qpn, w->wr.ud.remote_qkey = l->qkey;
		else if (s.verb == FETCH_ADD || s.verb == COMPARE_SWAP)
			w->wr.atomic.rkey = l->rkey, w->wr.atomic.compare_add = 1;
		else
			w->wr.rdma.rkey = l->rkey;
	}
}

void lane_start(struct lane *l)
{
	struct ibv_pd *pd = pretend_open(l->options);
	MUST(l->workload = find_workload(l->shape));
	make_cq(l, pd);
	if (l->shape.verb == SHARED_RECEIVE)
		MUST(l->srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = l->receive_slots - 1, .max_sge = 1}}));
	if (l->shape.verb == DATAGRAM) {
		struct mlx5dv_ah raw = {0};
		MUST(l->ah = ibv_create_ah(pd, &l->path));
		MUST(!mlx5dv_init_obj(&(struct mlx5dv_obj){.ah = {l->ah, &raw}}, MLX5DV_OBJ_AH));
		l->av = *raw.av;
		l->av.key.qkey.qkey = htobe32(l->qkey), l->av.dqp_dct = htobe32(l->peer_qpn | MLX5_EXTENDED_UD_AV);
	}
	uint32_t requests = 8;
	for (int i = 0; i < l->shape.queues; i++)
		make_qp(l, pd, &l->queues[i], &requests);
	prepare_requests(l);
}
