#include "go_asm.h"
#include "textflag.h"

// x86 keeps an uncached store behind all earlier stores. libmlx5's SFENCEs are
// for write-combining mappings, which VFIO does not make.
TEXT ·ring(SB), NOSPLIT, $0-8
	MOVQ   d+0(FP), AX
	MOVQ   Doorbell_Last(AX), DX
	TESTQ  DX, DX
	JEQ    done
	MOVWLZX Doorbell_Cursor(AX), BX
	BSWAPL BX
	MOVQ   Doorbell_record(AX), CX
	MOVL   BX, (CX)
	MOVQ   Doorbell_register(AX), CX
	MOVQ   DX, (CX)
	MOVQ   $0, Doorbell_Last(AX)

done:
	RET
