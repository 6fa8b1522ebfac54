/* Each function here is compiled once for every workload, so that its shape folds to constants. */
#include "lanes.h"
#include <errno.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

uint8_t payload[BUFFERS * LINE + 256];
uint16_t lengths[CHOICES], order[CHOICES];

INLINE int receives(struct shape s) { return s.verb == RECEIVE || s.verb == SHARED_RECEIVE; }
INLINE int completions(struct shape s) { return receives(s) ? s.batch : 1; }
INLINE uint32_t length(struct shape s, uint64_t i) { return s.length ?: lengths[i % CHOICES]; }
INLINE uint8_t *data(uint64_t i) { return payload + i % BUFFERS * LINE; }
INLINE uint64_t local(struct lane *l, struct shape s, uint64_t i, int span) { return l->local + i % BUFFERS * PAGE + span * s.length; }
INLINE uint64_t remote(struct lane *l, uint64_t i) { return l->remote + i % BUFFERS * PAGE; }
INLINE struct queue *queue(struct lane *l, struct shape s, uint64_t i) { return &l->queues[s.queues > 1 ? order[i % CHOICES] : 0]; }

typedef uint64_t __attribute__((may_alias)) word;
INLINE uint64_t pair(uint32_t first, uint32_t second) { return htobe32(first) | (uint64_t)htobe32(second) << 32; }

/* ---- libmlx5 through ibv_post_send and ibv_poll_cq ---- */

INLINE void classic_post(struct lane *l, struct shape s, uint64_t first)
{
	for (int k = 0; k < s.batch; k++) {
		uint64_t i = first + k;
		struct ibv_send_wr *w = &l->sends[k];
		for (int j = 0; j < s.spans; j++)
			l->sges[k][j].addr = s.is_inline ? (uintptr_t)data(i) : local(l, s, i, j);
		if (!s.length)
			l->sges[k][0].length = length(s, i);
		*(receives(s) ? &l->receives[k].wr_id : &w->wr_id) = i;
		if (s.verb <= COMPARE_SWAP && s.verb != SEND) /* atomics keep the address in the same place */
			w->wr.rdma.remote_addr = remote(l, i);
		if (s.verb == COMPARE_SWAP)
			w->wr.atomic.compare_add = i, w->wr.atomic.swap = i + 1;
	}
	if (s.verb == SHARED_RECEIVE)
		MUST(!ibv_post_srq_recv(l->srq, l->receives, &l->bad_receive));
	else if (s.verb == RECEIVE)
		MUST(!ibv_post_recv(l->queues->qp, l->receives, &l->bad_receive));
	else if (s.verb != EMPTY_POLL)
		MUST(!ibv_post_send(queue(l, s, first)->qp, l->sends, &l->bad_send));
}

INLINE uint64_t classic_poll(struct lane *l, struct shape s)
{
	int got = ibv_poll_cq(l->cq, completions(s), l->wcs);
	if (s.verb == EMPTY_POLL)
		return got;
	MUST(got == completions(s));
	uint64_t sum = 0;
	for (int k = 0; k < completions(s); k++) {
		MUST(l->wcs[k].status == IBV_WC_SUCCESS);
		sum += l->wcs[k].wr_id + (receives(s) ? l->wcs[k].byte_len : 0);
	}
	return sum;
}

/* ---- libmlx5 through ibv_wr_* and the extended CQ ---- */

INLINE void masked_add(word *e, struct lane *l, struct shape s, uint64_t i)
{
	e[2] = htobe64(remote(l, i)), e[3] = pair(l->rkey, 0), e[4] = pair(1, 0), e[5] = 0;
	e[6] = pair(4, l->lkey), e[7] = htobe64(local(l, s, i, 0));
}

INLINE void extended_request(struct lane *l, struct shape s, struct queue *q, uint64_t i)
{
	struct ibv_qp_ex *qp = q->qpx;
	switch (s.verb) {
	case WRITE: ibv_wr_rdma_write(qp, l->rkey, remote(l, i)); break;
	case READ: ibv_wr_rdma_read(qp, l->rkey, remote(l, i)); break;
	case FETCH_ADD: ibv_wr_atomic_fetch_add(qp, l->rkey, remote(l, i), 1); break;
	case COMPARE_SWAP: ibv_wr_atomic_cmp_swp(qp, l->rkey, remote(l, i), i, i + 1); break;
	case MASKED_ADD: {
		word e[8] = {pair(0x08 << 24 | MLX5_OPCODE_ATOMIC_MASKED_FA, q->number << 8 | 4), pair(MLX5_WQE_CTRL_CQ_UPDATE, 0)};
		masked_add(e, l, s, i);
		mlx5dv_wr_raw_wqe(q->dv, e);
		return;
	}
	default: ibv_wr_send(qp);
	}
	if (s.verb == DATAGRAM)
		ibv_wr_set_ud_addr(qp, l->ah, l->peer_qpn, l->qkey);
	if (s.is_inline) {
		ibv_wr_set_inline_data(qp, data(i), length(s, i));
	} else if (s.spans == 1) {
		ibv_wr_set_sge(qp, l->lkey, local(l, s, i, 0), s.length);
	} else {
		for (int j = 0; j < s.spans; j++)
			l->sges[0][j].addr = local(l, s, i, j);
		ibv_wr_set_sge_list(qp, s.spans, l->sges[0]);
	}
}

INLINE void extended_post(struct lane *l, struct shape s, uint64_t first)
{
	if (s.verb >= RECEIVE) /* there is no extended way to post receives */
		return classic_post(l, s, first);
	struct queue *q = queue(l, s, first);
	ibv_wr_start(q->qpx);
	for (int k = 0; k < s.batch; k++) {
		q->qpx->wr_id = first + k;
		q->qpx->wr_flags = k == s.batch - 1 ? IBV_SEND_SIGNALED : 0;
		extended_request(l, s, q, first + k);
	}
	MUST(!ibv_wr_complete(q->qpx));
}

INLINE uint64_t extended_poll(struct lane *l, struct shape s)
{
	static struct ibv_poll_cq_attr attr;
	struct ibv_cq_ex *cq = l->cqx;
	if (s.verb == EMPTY_POLL)
		return ibv_start_poll(cq, &attr) != ENOENT;
	uint64_t sum = 0;
	for (int k = 0; k < completions(s); k++) {
		MUST(!(k ? ibv_next_poll(cq) : ibv_start_poll(cq, &attr)) && cq->status == IBV_WC_SUCCESS);
		sum += cq->wr_id + (receives(s) ? ibv_wc_read_byte_len(cq) : 0);
	}
	ibv_end_poll(cq);
	return sum;
}

/* ---- The floor: WQEs written in line, with every size that can be known at compile
 * time, and no fences. It checks for room, keeps ids and looks at each CQE's kind,
 * but checks no bounds or keys and cannot be closed. ---- */

#define ORDER() asm volatile("" ::: "memory")

INLINE void direct_receives(struct lane *l, struct shape s, uint64_t first)
{
	struct queue *q = l->queues;
	uint32_t produced = q->produced, slot = q->head, mask = l->receive_slots - 1;
	MUST(produced - q->done + s.batch < l->receive_slots);
	for (int k = 0; k < s.batch; k++) {
		word *e = (word *)(q->receives + (s.verb == RECEIVE ? slot * 16 : slot * 32 + 16));
		e[0] = pair(s.length, l->lkey), e[1] = htobe64(local(l, s, first + k, 0));
		q->ids[slot] = first + k;
		slot = s.verb == RECEIVE ? (slot + 1) & mask : be16toh(((struct mlx5_wqe_srq_next_seg *)(e - 2))->next_wqe_index);
	}
	q->produced = produced + s.batch, q->head = slot;
	ORDER();
	q->record[MLX5_RCV_DBR] = htobe32(q->produced & 0xffff);
}

/* Returns the WQE's size in segments. */
INLINE uint32_t direct_body(struct lane *l, struct shape s, struct queue *q, word *e, uint64_t i)
{
	int at = s.verb == DATAGRAM ? 8 : s.verb == SEND ? 2 : s.verb <= READ ? 4 : 6;
	if (s.verb == MASKED_ADD)
		return masked_add(e, l, s, i), 4;
	if (s.verb == DATAGRAM)
		memcpy(e + 2, &l->av, sizeof l->av);
	else if (s.verb != SEND)
		e[2] = htobe64(remote(l, i)), e[3] = pair(l->rkey, 0);
	if (s.verb == FETCH_ADD)
		e[4] = htobe64(1), e[5] = 0;
	if (s.verb == COMPARE_SWAP)
		e[4] = htobe64(i + 1), e[5] = htobe64(i);
	if (!s.is_inline) { /* WQEs that all take two blocks never wrap */
		for (int j = 0; j < s.spans; j++)
			e[at + 2 * j] = pair(s.length, l->lkey), e[at + 2 * j + 1] = htobe64(local(l, s, i, j));
		return at / 2 + s.spans;
	}
	uint32_t n = length(s, i), header = htobe32(n | MLX5_INLINE_SEG);
	uint8_t *to = (uint8_t *)(e + at) + 4;
	size_t room = q->sends + l->send_blocks * 64 - to;
	memcpy(e + at, &header, 4);
	if (s.length || n <= room)
		memcpy(to, data(i), n);
	else
		memcpy(to, data(i), room), memcpy(q->sends, data(i) + room, n - room);
	return at / 2 + (4 + n + 15) / 16;
}

INLINE void direct_post(struct lane *l, struct shape s, uint64_t first)
{
	static const uint32_t opcodes[] = {
		[WRITE] = MLX5_OPCODE_RDMA_WRITE, [READ] = MLX5_OPCODE_RDMA_READ, [SEND] = MLX5_OPCODE_SEND, [DATAGRAM] = MLX5_OPCODE_SEND,
		[FETCH_ADD] = MLX5_OPCODE_ATOMIC_FA, [COMPARE_SWAP] = MLX5_OPCODE_ATOMIC_CS, [MASKED_ADD] = 0x08 << 24 | MLX5_OPCODE_ATOMIC_MASKED_FA};
	if (s.verb == EMPTY_POLL)
		return;
	if (receives(s))
		return direct_receives(l, s, first);
	struct queue *q = queue(l, s, first), held = *q;
	struct lane given = {.lkey = l->lkey, .rkey = l->rkey, .local = l->local, .remote = l->remote, .send_blocks = l->send_blocks};
	uint32_t mask = given.send_blocks - 1;
	MUST((uint16_t)(held.produced - held.done) + s.batch * 5 <= mask);
	word *e, control;
	for (int k = 0; k < s.batch; k++) {
		e = (word *)(held.sends + (held.produced & mask) * 64);
		uint32_t segments = direct_body(s.verb == DATAGRAM ? l : &given, s, &held, e, first + k);
		e[0] = control = pair(opcodes[s.verb] | (held.produced & 0xffff) << 8, held.number << 8 | segments), e[1] = 0;
		held.ids[held.produced & mask] = first + k;
		held.produced += (segments + 3) / 4;
	}
	e[1] = pair(MLX5_WQE_CTRL_CQ_UPDATE, 0);
	q->produced = held.produced;
	ORDER();
	held.record[MLX5_SND_DBR] = htobe32(held.produced & 0xffff);
	ORDER();
	*(volatile word *)held.doorbell = control;
}

INLINE uint64_t direct_poll(struct lane *l, struct shape s)
{
	uint64_t sum = 0;
	uint32_t taken = l->taken, entries = l->cq_entries;
	for (int k = 0; k < completions(s); k++, taken++) {
		struct mlx5_cqe64 *c = l->completions + (taken & (entries - 1));
		uint8_t own = *(volatile uint8_t *)&c->op_own;
		if ((own & 1) != !!(taken & entries) || own >> 4 == MLX5_CQE_INVALID)
			return sum;
		ORDER();
		MUST(own >> 4 == (receives(s) ? MLX5_CQE_RESP_SEND : MLX5_CQE_REQ));
		struct queue *q = l->queues + (s.queues > 1 ? be32toh(c->srqn_uidx) - l->queues->user_index : 0);
		uint32_t counter = be16toh(c->wqe_counter);
		if (s.verb == SHARED_RECEIVE) {
			((struct mlx5_wqe_srq_next_seg *)(q->receives + q->tail * 32))->next_wqe_index = c->wqe_counter;
			q->tail = counter, q->done++;
		} else if (s.verb == RECEIVE) {
			counter = q->done++;
		} else {
			q->done = counter;
		}
		sum += receives(s) ? q->ids[counter & (l->receive_slots - 1)] + be32toh(c->byte_cnt) : q->ids[counter & (l->send_blocks - 1)];
	}
	ORDER();
	l->cq_record[0] = htobe32((l->taken = taken) & 0xffffff);
	return sum;
}

/* ---- One copy of each for every workload ---- */

/* name, verb, batch, length, inline, spans, queues */
#define WORKLOADS(X) \
	X(write8, WRITE, 1, 8, 1, 1, 1) X(write8x4, WRITE, 4, 8, 1, 1, 1) X(write8x32, WRITE, 32, 8, 1, 1, 1) \
	X(page, WRITE, 1, PAGE, 0, 1, 1) X(pagex4, WRITE, 4, PAGE, 0, 1, 1) X(pagex32, WRITE, 32, PAGE, 0, 1, 1) \
	X(read, READ, 1, PAGE, 0, 1, 1) X(add, FETCH_ADD, 1, 8, 0, 1, 1) X(swap, COMPARE_SWAP, 1, 8, 0, 1, 1) \
	X(masked, MASKED_ADD, 1, 4, 0, 1, 1) X(send64, SEND, 1, 64, 1, 1, 1) X(send64x32, SEND, 32, 64, 1, 1, 1) \
	X(random, SEND, 1, 0, 1, 1, 1) X(gather, WRITE, 1, 1024, 0, 3, 1) X(datagram, DATAGRAM, 1, 1024, 0, 1, 1) \
	X(receive, RECEIVE, 32, PAGE, 0, 1, 1) X(shared, SHARED_RECEIVE, 32, PAGE, 0, 1, 1) \
	X(empty, EMPTY_POLL, 1, 0, 0, 1, 1) X(many, WRITE, 1, PAGE, 0, 1, 1024)

struct workload {
	struct shape shape;
	struct {
		void (*post)(struct lane *, uint64_t);
		uint64_t (*poll)(struct lane *);
		uint64_t (*lap)(struct lane *, uint64_t, uint64_t);
	} apis[DIRECT + 1];
};

#define DEFINE_API(api, name, ...) \
	static void api##_post_##name(struct lane *l, uint64_t first) { api##_post(l, (struct shape){__VA_ARGS__}, first); } \
	static uint64_t api##_poll_##name(struct lane *l) { return api##_poll(l, (struct shape){__VA_ARGS__}); } \
	static uint64_t api##_lap_##name(struct lane *l, uint64_t first, uint64_t end) \
	{ \
		const struct shape s = {__VA_ARGS__}; \
		uint64_t sum = 0; \
		for (; first < end; first += s.batch) \
			api##_post(l, s, first), sum += api##_poll(l, s); \
		return sum; \
	}
#define DEFINE(...) DEFINE_API(classic, __VA_ARGS__) DEFINE_API(extended, __VA_ARGS__) DEFINE_API(direct, __VA_ARGS__)
#define API(api, name) {api##_post_##name, api##_poll_##name, api##_lap_##name}
#define ROW(name, ...) {{__VA_ARGS__}, {API(classic, name), API(extended, name), API(direct, name)}},
WORKLOADS(DEFINE)
static const struct workload workloads[] = {WORKLOADS(ROW)};

const struct workload *find_workload(struct shape s)
{
	for (size_t i = 0; i < sizeof workloads / sizeof *workloads; i++)
		if (!memcmp(&workloads[i].shape, &s, sizeof s))
			return &workloads[i];
	return NULL;
}

uint64_t lane_lap(struct lane *l, uint64_t first, uint64_t end) { return l->workload->apis[l->api].lap(l, first, end); }
void lane_post(struct lane *l, uint64_t first) { l->workload->apis[l->api].post(l, first); }
uint64_t lane_poll(struct lane *l) { return l->workload->apis[l->api].poll(l); }
