#include "go_asm.h"
#include "textflag.h"

// From an address, a length and a key that is already in the card's order, to a data segment.
DATA  segmentOrder<>+0(SB)/8, $0x0f0e0d0c08090a0b
DATA  segmentOrder<>+8(SB)/8, $0x0001020304050607
GLOBL segmentOrder<>(SB), RODATA|NOPTR, $16

// BOTH puts two words in each half of a register.
#define BOTH(first, second, x, y) \
	VMOVQ       first, x;        \
	VPINSRQ     $1, second, x, x; \
	VINSERTI128 $1, x, y, y

// Each half of a register holds one frame's address and length, as its slice does.
TEXT ·namePairsAVX2(SB), NOSPLIT, $0-40
	MOVQ s+0(FP), AX
	MOVQ room+8(FP), DI
	MOVQ frames+16(FP), SI
	MOVQ count+24(FP), CX

	MOVQ frameSource_start(AX), R8
	MOVQ frameSource_least(AX), R9
	BOTH(R8, R9, X3, Y3)                   // the least that each may be
	ADDQ frameSource_size(AX), R8
	MOVQ frameSource_spread(AX), R10
	LEAQ -1(R9)(R10*1), R10
	BOTH(R8, R10, X4, Y4)                  // the most for the frame's end, and for its length
	MOVQ frameSource_address(AX), R8
	ADDQ frameSource_key(AX), R9
	BOTH(R8, R9, X5, Y5)                   // from above the least, to what the card calls them
	VBROADCASTI128 segmentOrder<>(SB), Y6
	XORL DX, DX

pair:
	VMOVDQU     (SI), X0
	VINSERTI128 $1, 24(SI), Y0, Y0
	VPSRLDQ     $8, Y0, Y1
	VPADDQ      Y0, Y1, Y1
	VPSUBQ      Y1, Y4, Y1
	VPSUBQ      Y3, Y0, Y0
	VPOR        Y0, Y1, Y1
	VTESTPD     Y1, Y1                     // a sign bit shows a limit to be passed
	JNE         done
	VPADDQ      Y5, Y0, Y0
	VPSHUFB     Y6, Y0, Y0
	VMOVDQU     Y0, (DI)
	ADDQ        $48, SI
	ADDQ        $32, DI
	ADDQ        $2, DX
	CMPQ        DX, CX
	JLT         pair

done:
	VZEROUPPER
	MOVQ DX, ret+32(FP)
	RET
