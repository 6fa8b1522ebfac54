#include "go_asm.h"
#include "textflag.h"

#define OSHST $0x2

TEXT ·ring(SB), NOSPLIT, $0-8
	MOVD d+0(FP), R0
	MOVD Doorbell_Last(R0), R1
	CBZ  R1, done
	MOVHU Doorbell_Cursor(R0), R2
	REVW R2, R2
	MOVD Doorbell_record(R0), R3
	MOVD Doorbell_register(R0), R4
	DMB  OSHST                     // the requests, before the record
	MOVW R2, (R3)
	DMB  OSHST                     // the record, before the doorbell
	MOVD R1, (R4)
	MOVD ZR, Doorbell_Last(R0)

done:
	RET
