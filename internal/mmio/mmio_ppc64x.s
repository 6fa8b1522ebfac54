//go:build ppc64 || ppc64le

#include "textflag.h"

// LWSYNC does not order uncached accesses, so registers take the full SYNC.

TEXT ·Load32(SB), NOSPLIT, $0-12
	MOVD  p+0(FP), R3
	SYNC
	MOVWZ (R3), R3
	SYNC
	MOVW  R3, ret+8(FP)
	RET

TEXT ·Store32(SB), NOSPLIT, $0-12
	MOVD  p+0(FP), R3
	MOVWZ v+8(FP), R4
	SYNC
	MOVW  R4, (R3)
	RET

TEXT ·Store64(SB), NOSPLIT, $0-16
	MOVD p+0(FP), R3
	MOVD v+8(FP), R4
	SYNC
	MOVD R4, (R3)
	RET

TEXT ·Acquire(SB), NOSPLIT, $0-0
	LWSYNC
	RET
