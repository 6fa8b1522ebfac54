#include "textflag.h"

// x86 keeps these accesses in program order, so the call is all the barrier there is.

TEXT ·Load32(SB), NOSPLIT, $0-8
	MOVL p+0(FP), AX
	MOVL (AX), AX
	MOVL AX, ret+4(FP)
	RET

TEXT ·Store32(SB), NOSPLIT, $0-8
	MOVL p+0(FP), AX
	MOVL v+4(FP), BX
	MOVL BX, (AX)
	RET
