#include "frames.h"

#define INLINE static inline __attribute__((always_inline))

/* Nothing reads the frames, so their memory need not exist. A request's id is its buffer's address. */
enum { LKEY = 0x1234, MEMORY = 0x10000000 };

INLINE void post_receives(struct frame_lane *l)
{
	struct ibv_recv_wr *bad;
	MUST(!ibv_post_recv(l->qp, l->receives, &bad));
}

/* Takes a batch, and leaves its buffers ready to be posted again, and with forward to be sent. */
INLINE uint64_t take(struct frame_lane *l, enum api api, int forward)
{
	static struct ibv_poll_cq_attr attr;
	struct ibv_cq_ex *cq = l->received.cqx;
	uint64_t sum = 0;
	if (api == CLASSIC)
		MUST(ibv_poll_cq(l->received.cq, MAX_BATCH, l->wcs) == MAX_BATCH);
	for (int k = 0; k < MAX_BATCH; k++) {
		if (api == CLASSIC)
			MUST(l->wcs[k].status == IBV_WC_SUCCESS);
		else
			MUST(!(k ? ibv_next_poll(cq) : ibv_start_poll(cq, &attr)) && cq->status == IBV_WC_SUCCESS);
		uint64_t address = api == CLASSIC ? l->wcs[k].wr_id : cq->wr_id;
		uint32_t length = api == CLASSIC ? l->wcs[k].byte_len : ibv_wc_read_byte_len(cq);
		l->receives[k].wr_id = l->receive_sges[k].addr = address;
		if (forward)
			l->send_sges[k].addr = address, l->send_sges[k].length = length;
		sum += length;
	}
	if (api == EXTENDED)
		ibv_end_poll(cq);
	return sum;
}

INLINE uint64_t send_batch(struct frame_lane *l, enum api api, int forward, uint64_t first)
{
	static struct ibv_poll_cq_attr attr;
	if (api == EXTENDED)
		ibv_wr_start(l->qpx);
	for (int k = 0; k < MAX_BATCH; k++) {
		uint64_t address = forward ? l->send_sges[k].addr : MEMORY + (first + k) % BUFFERS * FRAME_ROOM;
		uint32_t length = forward ? l->send_sges[k].length : l->lengths[(first + k) % FRAME_LENGTHS];
		if (api == EXTENDED) {
			l->qpx->wr_flags = k == MAX_BATCH - 1 ? IBV_SEND_SIGNALED : 0;
			ibv_wr_send(l->qpx);
			ibv_wr_set_sge(l->qpx, LKEY, address, length);
		} else if (!forward) {
			l->send_sges[k].addr = address, l->send_sges[k].length = length;
		}
	}
	if (api == EXTENDED) {
		MUST(!ibv_wr_complete(l->qpx) && !ibv_start_poll(l->sent.cqx, &attr) && l->sent.cqx->status == IBV_WC_SUCCESS);
		ibv_end_poll(l->sent.cqx);
	} else {
		struct ibv_send_wr *bad;
		MUST(!ibv_post_send(l->qp, l->sends, &bad) && ibv_poll_cq(l->sent.cq, 1, l->wcs) == 1 && l->wcs->status == IBV_WC_SUCCESS);
	}
	return MAX_BATCH;
}

INLINE uint64_t lap(struct frame_lane *l, enum api api, enum frame_work work, uint64_t first, uint64_t end)
{
	uint64_t sum = 0;
	for (; first < end; first += MAX_BATCH) {
		if (work != SEND_FRAMES)
			sum += take(l, api, work == FORWARD_FRAMES);
		if (work != RECEIVE_FRAMES)
			sum += send_batch(l, api, work == FORWARD_FRAMES, first);
		if (work != SEND_FRAMES)
			post_receives(l);
	}
	return sum;
}

/* Each case is compiled apart, so that its choices fold. */
uint64_t frames_lap(struct frame_lane *l, uint64_t first, uint64_t end)
{
#define CASE(w) case w: return l->api == CLASSIC ? lap(l, CLASSIC, w, first, end) : lap(l, EXTENDED, w, first, end);
	switch (l->work) {
		CASE(SEND_FRAMES) CASE(RECEIVE_FRAMES) CASE(FORWARD_FRAMES)
	}
	fail("no such work");
}

static struct frame_cq make_frame_cq(struct frame_lane *l, struct ibv_pd *pd)
{
	struct lane plain = {.api = l->api, .options = l->options, .cq_entries = FRAME_CQ_ENTRIES};
	make_cq(&plain, pd);
	return (struct frame_cq){plain.cq, plain.cqx, plain.completions};
}

void frames_start(struct frame_lane *l)
{
	struct ibv_pd *pd = pretend_open(l->options);
	l->sent = make_frame_cq(l, pd), l->received = make_frame_cq(l, pd);
	struct ibv_qp_init_attr_ex a = {
		.qp_type = IBV_QPT_RAW_PACKET, .send_cq = l->sent.cq, .recv_cq = l->received.cq, .pd = pd, .comp_mask = IBV_QP_INIT_ATTR_PD,
		.cap = {.max_send_wr = FRAME_SLOTS / 2, .max_recv_wr = FRAME_SLOTS, .max_send_sge = 1, .max_recv_sge = 1}};
	if (l->api == EXTENDED)
		a.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, a.send_ops_flags = IBV_QP_EX_WITH_SEND;
	pretend_next_qpn = l->number;
	MUST(l->qp = ibv_create_qp_ex(pd->context, &a));
	l->user_index = pretend_last_user_index;
	if (l->api == EXTENDED)
		l->qpx = ibv_qp_to_qp_ex(l->qp);
	for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr change = {.qp_state = state, .port_num = 1};
		MUST(!ibv_modify_qp(l->qp, &change, IBV_QP_STATE | (state == IBV_QPS_INIT ? IBV_QP_PORT : 0)));
	}
	for (int k = 0; k < MAX_BATCH; k++) {
		int last = k == MAX_BATCH - 1;
		l->send_sges[k] = l->receive_sges[k] = (struct ibv_sge){.length = FRAME_ROOM, .lkey = LKEY};
		l->receives[k] = (struct ibv_recv_wr){.next = last ? NULL : &l->receives[k + 1], .sg_list = &l->receive_sges[k], .num_sge = 1};
		l->sends[k] = (struct ibv_send_wr){.next = last ? NULL : &l->sends[k + 1], .sg_list = &l->send_sges[k], .num_sge = 1,
						   .opcode = IBV_WR_SEND, .send_flags = last ? IBV_SEND_SIGNALED : 0};
	}
	for (int i = 0; i < FRAME_SLOTS; i++) {
		l->receives[i % MAX_BATCH].wr_id = l->receive_sges[i % MAX_BATCH].addr = MEMORY + i * FRAME_ROOM;
		if (i % MAX_BATCH == MAX_BATCH - 1)
			post_receives(l);
	}
}
