// One RC queue pair and one region on stock libibverbs, worked by lines of text
// over TCP on loopback. It checks nothing: the Go test at the other end does.
//
//	verbspeer PORT IP	where IP is the RoCEv2 address to use
//
// It starts with "QPN PSN ADDRESS RKEY". Then, with all numbers decimal:
//
//	connect IP QPN PSN MTU		-> ok
//	put OFFSET LENGTH, then bytes	-> ok
//	get OFFSET LENGTH		-> bytes
//	recv OFFSET LENGTH		-> ok
//	post OFFSET LENGTH OPCODE ADDRESS RKEY A B -> ok   (A: immediate, addend or compare; B: swap)
//	wait				-> STATUS OPCODE BYTES IMMEDIATE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
	MEMORY = 1 << 19,
	DEPTH = 128,
	READS = 16,
	FIRST_PSN = 0xffff00, // soon wraps
	ACK_TIMEOUT = 17,     // half a second
	ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
};

#define CHECK(x) do { if (!(x)) err(1, "%s", #x); } while (0)
#define VERB(x) CHECK((errno = (x)) == 0)

static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static int gid_index;

static union ibv_gid parse_gid(const char *ip)
{
	union ibv_gid gid = {.raw = {[10] = 0xff, 0xff}};
	CHECK(inet_pton(AF_INET, ip, gid.raw + 12) == 1 || inet_pton(AF_INET6, ip, gid.raw) == 1);
	return gid;
}

static struct ibv_context *open_by_address(union ibv_gid gid)
{
	struct ibv_device **devices;
	CHECK(devices = ibv_get_device_list(NULL));
	for (; *devices; devices++) {
		struct ibv_context *context;
		struct ibv_gid_entry entry;
		CHECK(context = ibv_open_device(*devices));
		for (gid_index = 0; gid_index < 32; gid_index++)
			if (!ibv_query_gid_ex(context, 1, gid_index, &entry, 0) && entry.gid_type == IBV_GID_TYPE_ROCE_V2 &&
			    !memcmp(&entry.gid, &gid, sizeof gid))
				return context;
	}
	errx(1, "no RDMA device has that address");
}

static void create(const char *ip)
{
	struct ibv_context *context = open_by_address(parse_gid(ip));
	struct ibv_pd *pd;
	CHECK(pd = ibv_alloc_pd(context));
	CHECK(mr = ibv_reg_mr(pd, aligned_alloc(4096, MEMORY), MEMORY, ACCESS));
	CHECK(channel = ibv_create_comp_channel(context));
	CHECK(cq = ibv_create_cq(context, 2 * DEPTH, NULL, channel, 0));
	// Not sq_sig_all: with it, mlx5 puts an atomic's reply in the completion, and sources disagree on its byte order there.
	struct ibv_qp_init_attr init = {.qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq, .cap = {DEPTH, DEPTH, 1, 1}};
	CHECK(qp = ibv_create_qp(pd, &init));
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ACCESS};
	VERB(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
}

static void connect_to(const char *ip, unsigned qpn, unsigned psn, unsigned mtu)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTR, .path_mtu = __builtin_ctz(mtu) - 7, .dest_qp_num = qpn, .rq_psn = psn,
		.max_dest_rd_atomic = READS, .min_rnr_timer = 12,
		.ah_attr = {.is_global = 1, .port_num = 1, .grh = {.dgid = parse_gid(ip), .sgid_index = gid_index, .hop_limit = 64}},
		.sq_psn = FIRST_PSN, .timeout = ACK_TIMEOUT, .retry_cnt = 7, .rnr_retry = 7, .max_rd_atomic = READS,
	};
	VERB(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			   IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	VERB(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			   IBV_QP_MAX_QP_RD_ATOMIC));
}

static void post(struct ibv_sge *sge, const unsigned long *n)
{
	struct ibv_send_wr wr = {.sg_list = sge, .num_sge = sge->length > 0, .opcode = n[0], .send_flags = IBV_SEND_SIGNALED}, *bad;
	if (wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.remote_addr = n[1];
		wr.wr.atomic.rkey = n[2];
		wr.wr.atomic.compare_add = n[3];
		wr.wr.atomic.swap = n[4];
	} else {
		wr.wr.rdma.remote_addr = n[1];
		wr.wr.rdma.rkey = n[2];
		wr.imm_data = htonl(n[3]);
	}
	VERB(ibv_post_send(qp, &wr, &bad));
}

static void await(FILE *out)
{
	struct ibv_wc wc = {0};
	struct ibv_cq *woken;
	void *unused;
	while (!ibv_poll_cq(cq, 1, &wc)) {
		VERB(ibv_req_notify_cq(cq, 0));
		if (ibv_poll_cq(cq, 1, &wc))
			break;
		CHECK(!ibv_get_cq_event(channel, &woken, &unused));
		ibv_ack_cq_events(cq, 1);
	}
	fprintf(out, "%d %d %u %u\n", wc.status, wc.opcode, wc.byte_len, wc.wc_flags & IBV_WC_WITH_IMM ? ntohl(wc.imm_data) : 0);
}

static void obey(const char *line, FILE *in, FILE *out)
{
	char word[16], ip[64];
	unsigned long n[7] = {0};
	sscanf(line, "%15s %lu %lu %lu %lu %lu %lu %lu", word, n, n + 1, n + 2, n + 3, n + 4, n + 5, n + 6);
	char *memory = (char *)mr->addr + n[0];
	struct ibv_sge sge = {(uintptr_t)memory, n[1], mr->lkey};
	struct ibv_recv_wr receive = {.sg_list = &sge, .num_sge = sge.length > 0}, *bad;
	if (!strcmp(word, "get")) {
		fwrite(memory, 1, sge.length, out);
		return;
	} else if (!strcmp(word, "wait")) {
		await(out);
		return;
	} else if (!strcmp(word, "put")) {
		CHECK(fread(memory, 1, sge.length, in) == sge.length);
	} else if (!strcmp(word, "recv")) {
		VERB(ibv_post_recv(qp, &receive, &bad));
	} else if (!strcmp(word, "post")) {
		post(&sge, n + 2);
	} else {
		CHECK(sscanf(line, "connect %63s %lu %lu %lu", ip, n, n + 1, n + 2) == 4);
		connect_to(ip, n[0], n[1], n[2]);
	}
	fputs("ok\n", out);
}

int main(int argc, char **argv)
{
	CHECK(argc == 3);
	create(argv[2]);
	struct sockaddr_in address = {AF_INET, htons(atoi(argv[1])), {htonl(INADDR_LOOPBACK)}};
	int listener = socket(AF_INET, SOCK_STREAM, 0), conn, on = 1;
	CHECK(!bind(listener, (struct sockaddr *)&address, sizeof address) && !listen(listener, 1));
	warnx("listening");
	CHECK((conn = accept(listener, NULL, NULL)) >= 0);
	setsockopt(conn, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
	FILE *in = fdopen(conn, "r"), *out = fdopen(conn, "w");
	fprintf(out, "%u %u %lu %u\n", qp->qp_num, FIRST_PSN, (unsigned long)mr->addr, mr->rkey);
	for (char line[256]; !fflush(out) && fgets(line, sizeof line, in);)
		obey(line, in, out);
	VERB(ibv_destroy_qp(qp));
	return 0;
}
