// The twin of test/shmemsequence, for OpenSHMEM 1.4: see there.
#include <inttypes.h>
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WORDS = 4096, FEW = 4, MOST = 200, STEPS = 400 };

static uint64_t common, own;

static uint64_t next(uint64_t *state) {
	uint64_t z = *state += 0x9e3779b97f4a7c15;
	z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
	z = (z ^ z >> 27) * 0x94d049bb133111eb;
	return z ^ z >> 31;
}

static int pick(int n) { return next(&common) % n; }

static uint64_t digest(uint64_t sum, const void *data, size_t size) {
	for (const unsigned char *p = data; size--; p++)
		sum = (sum ^ *p) * 0x100000001b3;
	return sum;
}

// In Debian's Open MPI 4.1.4, the 4-byte compare-swap overruns its own stack, and fetch-and,
// fetch-or and fetch-xor ignore their operand. Only one PE at a time aims those at a word, so
// here each is made of a fetch and an operation that works.
static unsigned narrow_compare_swap(unsigned *word, unsigned compare, unsigned v, int to) {
	unsigned old = shmem_uint_atomic_fetch(word, to);
	return old == compare ? shmem_uint_atomic_swap(word, v, to) : old;
}

#define ATOMIC(NAME, TYPE, COMPARE_SWAP) \
	static TYPE NAME##_atomic(int op, TYPE *word, TYPE v, int to) { \
		TYPE old; \
		switch (op) { \
		case 0: shmem_##NAME##_atomic_inc(word, to); return 0; \
		case 1: shmem_##NAME##_atomic_add(word, v, to); return 0; \
		case 2: shmem_##NAME##_atomic_and(word, v | v << 7, to); return 0; \
		case 3: shmem_##NAME##_atomic_or(word, v & v << 7, to); return 0; \
		case 4: shmem_##NAME##_atomic_xor(word, v, to); return 0; \
		case 5: shmem_##NAME##_atomic_set(word, v, to); return 0; \
		case 6: return shmem_##NAME##_atomic_fetch(word, to); \
		case 7: return shmem_##NAME##_atomic_fetch_inc(word, to); \
		case 8: return shmem_##NAME##_atomic_fetch_add(word, v, to); \
		case 9: old = shmem_##NAME##_atomic_fetch(word, to), shmem_##NAME##_atomic_and(word, v, to); return old; \
		case 10: old = shmem_##NAME##_atomic_fetch(word, to), shmem_##NAME##_atomic_or(word, v, to); return old; \
		case 11: old = shmem_##NAME##_atomic_fetch(word, to), shmem_##NAME##_atomic_xor(word, v, to); return old; \
		case 12: return shmem_##NAME##_atomic_swap(word, v, to); \
		} \
		return COMPARE_SWAP(word, shmem_##NAME##_atomic_fetch(word, to) + (v & 1), v, to); \
	}
ATOMIC(uint, unsigned, narrow_compare_swap)
ATOMIC(ulong, unsigned long, shmem_ulong_atomic_compare_swap)

int main(int argc, char **argv) {
	shmem_init();
	int me = shmem_my_pe(), pes = shmem_n_pes();
	common = strtoull(argv[1], NULL, 10), own = common + 1000 * (me + 1);
	long *table = shmem_calloc(WORDS, 8), *in = shmem_calloc(WORDS, 8), *out = shmem_calloc(WORDS, 8), *work = shmem_calloc(WORDS, 8);
	long *sync = shmem_malloc(SHMEM_SYNC_SIZE * 8);
	unsigned *narrow = shmem_calloc(FEW, 4);
	unsigned long *wide = shmem_calloc(FEW, 8);
	for (int i = 0; i < SHMEM_SYNC_SIZE; i++)
		sync[i] = SHMEM_SYNC_VALUE;
	char name[64];
	snprintf(name, sizeof name, "%s.%d", argv[2], me);
	FILE *log = fopen(name, "w");

	for (int step = 0; step < STEPS; step++) {
		int kind = pick(16), to = (me + pick(pes)) % pes, root = pick(pes), n = 1 + pick(MOST), at = pick(WORDS - 4 * MOST);
		int near = 1 + pick(3), far = 1 + pick(3), op = pick(14);
		for (int i = 0; i < WORDS; i++)
			in[i] = next(&own), out[i] = 0;
		shmem_barrier_all();
		switch (kind) {
		case 0: shmem_long_put(table + at, in, n, to); break;
		case 1: shmem_long_put_nbi(table + at, in, n, to); shmem_fence(); shmem_long_p(table + at, in[n], to); break;
		case 2: shmem_long_iput(table + at, in, far, near, n, to); break;
		case 3: shmem_long_get(out, table + at, n, to); out[n] = shmem_long_g(table + at, root); break;
		case 4: shmem_long_iget(out, table + at, near, far, n, to); break;
		case 5: case 6: case 7: out[0] = uint_atomic(op, narrow + at % FEW, in[0], op < 5 ? root : to); break;
		case 8: case 9: case 10: out[0] = ulong_atomic(op, wide + at % FEW, in[0], op < 5 ? root : to); break;
		case 11:
			shmem_broadcast64(out, in, n, root, 0, 0, pes, sync);
			if (me == root) // which 1.5 does itself
				memcpy(out, in, 8 * n);
			break;
		case 12:
			if (op % 2)
				shmem_fcollect64(out, in, n, 0, 0, pes, sync);
			else
				shmem_collect64(out, in, 1 + (n + me) % 7, 0, 0, pes, sync);
			break;
		case 13: shmem_alltoall64(out, in, op % 2 ? n : far, 0, 0, pes, sync); break;
		default: {
			void (*reductions[])(long *, const long *, int, int, int, int, long *, long *) = {
				shmem_long_sum_to_all, shmem_long_prod_to_all, shmem_long_min_to_all, shmem_long_max_to_all,
				shmem_long_and_to_all, shmem_long_or_to_all, shmem_long_xor_to_all};
			if (kind == 14)
				reductions[op % 7](out, in, n, 0, 0, pes, work, sync);
			else if (me % 2)
				reductions[op % 7](out, in, n, 1, 1, pes / 2, work, sync);
		}
		}
		shmem_barrier_all();
		uint64_t sum = digest(digest(digest(digest(1, table, 8 * WORDS), out, 8 * WORDS), narrow, 4 * FEW), wide, 8 * FEW);
		fprintf(log, "step %d kind %d op %d: %016" PRIx64 "\n", step, kind, op, sum);
	}
	fclose(log);
	shmem_finalize();
	return 0;
}
