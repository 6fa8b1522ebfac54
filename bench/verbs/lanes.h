/* The workloads of internal/laps, for libmlx5 and for hand-inlined C. */
#ifndef LANES_H
#define LANES_H
#include "device.h"

enum { MAX_BATCH = 32, MAX_SPANS = 3, BUFFERS = 64, PAGE = 4096, LINE = 64, CHOICES = 1 << 16 };
enum verb { WRITE, READ, SEND, FETCH_ADD, COMPARE_SWAP, MASKED_ADD, DATAGRAM, RECEIVE, SHARED_RECEIVE, EMPTY_POLL };
enum api { CLASSIC, EXTENDED, DIRECT };

/* As laps.Workload. */
struct shape {
	int verb, batch, length, is_inline, spans, queues;
};

/* One QP, and for the floor its indexes and ids. */
struct queue {
	struct ibv_qp *qp;
	struct ibv_qp_ex *qpx;
	struct mlx5dv_qp_ex *dv;
	uint8_t *sends, *receives;
	uint32_t *record;
	uint64_t *doorbell, *ids;
	uint32_t number, user_index, produced, done, head, tail;
};

struct lane {
	/* Given. */
	struct shape shape;
	enum api api;
	struct pretend_options options;
	uint32_t send_blocks, receive_slots, cq_entries, lkey, rkey, peer_qpn, qkey;
	uint64_t local, remote;
	struct ibv_ah_attr path;
	struct queue *queues; /* with their numbers */

	/* Made by lane_start. */
	const struct workload *workload;
	struct ibv_cq *cq;
	struct ibv_cq_ex *cqx;
	struct ibv_srq *srq;
	struct ibv_ah *ah;
	struct mlx5_wqe_av av;
	struct mlx5_cqe64 *completions;
	uint32_t *cq_record, taken;
	struct ibv_send_wr sends[MAX_BATCH], *bad_send;
	struct ibv_recv_wr receives[MAX_BATCH], *bad_receive;
	struct ibv_sge sges[MAX_BATCH][MAX_SPANS];
	struct ibv_wc wcs[MAX_BATCH];
};

extern uint8_t payload[BUFFERS * LINE + 256];
extern uint16_t lengths[CHOICES], order[CHOICES];

void lane_start(struct lane *l);
/* Runs operations, and returns the sum of the ids that completed and the bytes received. */
uint64_t lane_lap(struct lane *l, uint64_t first, uint64_t end);
/* The two halves of one batch, for a caller that goes through cgo. */
void lane_post(struct lane *l, uint64_t first);
uint64_t lane_poll(struct lane *l);

/* Between the C files. */
void make_cq(struct lane *l, struct ibv_pd *pd);
const struct workload *find_workload(struct shape s);
__attribute__((cold, noreturn)) void fail(const char *what);
#define MUST(x) do { if (__builtin_expect(!(x), 0)) fail(#x); } while (0)
#endif
