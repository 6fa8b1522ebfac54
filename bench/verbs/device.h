/* A pretend ConnectX that the stock libibverbs and libmlx5 can open. Any failure ends the process. */
#ifndef DEVICE_H
#define DEVICE_H
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>

struct pretend_options {
	int single_threaded; /* MLX5_SINGLE_THREADED=1 */
	int no_blueflame;    /* MLX5_SHUT_UP_BF=1: 8-byte doorbells only */
};

/* libmlx5 keeps its choice of locking in a global that each open overwrites, so
 * make the queues of one device before opening another. */
struct ibv_pd *pretend_open(struct pretend_options o);
/* Removes the card's sysfs tree. */
void pretend_remove(void);

extern uint32_t pretend_next_qpn;        /* the number that the next QP gets */
extern uint32_t pretend_last_user_index; /* what the library asked to see in the last QP's CQEs */
extern uint8_t pretend_dmac[6];          /* what every GID resolves to */
#endif
