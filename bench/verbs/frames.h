/* The Ethernet workloads, on a raw packet QP of libmlx5's. */
#ifndef FRAMES_H
#define FRAMES_H
#include "lanes.h"

enum { FRAME_LENGTHS = 1024, FRAME_ROOM = 2048, FRAME_SLOTS = 1024, FRAME_CQ_ENTRIES = 2048 };
enum frame_work { SEND_FRAMES, RECEIVE_FRAMES, FORWARD_FRAMES };

struct frame_lane {
	/* Given. */
	enum frame_work work;
	enum api api;
	struct pretend_options options;
	uint32_t number;
	uint16_t lengths[FRAME_LENGTHS];

	/* Made by frames_start. */
	struct ibv_qp *qp;
	struct ibv_qp_ex *qpx;
	struct frame_cq {
		struct ibv_cq *cq;
		struct ibv_cq_ex *cqx;
		void *entries;
	} sent, received;
	uint32_t user_index;
	struct ibv_send_wr sends[MAX_BATCH];
	struct ibv_recv_wr receives[MAX_BATCH];
	struct ibv_sge send_sges[MAX_BATCH], receive_sges[MAX_BATCH];
	struct ibv_wc wcs[MAX_BATCH];
};

void frames_start(struct frame_lane *l);
/* Returns how many frames were sent, plus the bytes received. */
uint64_t frames_lap(struct frame_lane *l, uint64_t first, uint64_t end);
#endif
