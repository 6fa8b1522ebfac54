#include "textflag.h"

// A device lies in the outer shareable domain.
#define OSHLD $0x1
#define OSHST $0x2
#define OSH   $0x3

TEXT ·Load32(SB), NOSPLIT, $0-12
	MOVD  p+0(FP), R0
	MOVWU (R0), R0
	DMB   OSHLD
	MOVW  R0, ret+8(FP)
	RET

TEXT ·Store32(SB), NOSPLIT, $0-12
	MOVD  p+0(FP), R0
	MOVWU v+8(FP), R1
	DMB   OSH
	MOVW  R1, (R0)
	RET

TEXT ·Store64(SB), NOSPLIT, $0-16
	MOVD p+0(FP), R0
	MOVD v+8(FP), R1
	DMB  OSHST
	MOVD R1, (R0)
	RET

TEXT ·Acquire(SB), NOSPLIT, $0-0
	DMB OSHLD
	RET
