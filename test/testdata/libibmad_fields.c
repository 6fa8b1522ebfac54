/* Prints where libibmad keeps each field: its constant, first bit and width.
 * names.h lists the constants of enum MAD_FIELDS as FIELD(name). */
#include <infiniband/mad.h>
#include <stdio.h>
#include <string.h>

static void print(const char *name, enum MAD_FIELDS field)
{
	static const uint8_t zeros[256];
	int first = -1, width = 0;

	/* A bit belongs to the field if setting it alone changes the value read. */
	for (int bit = 0; bit < 8 * 256; bit++) {
		uint8_t wire[512] = {0}, value[512] = {0};

		wire[bit / 8] = 0x80 >> bit % 8;
		mad_decode_field(wire, field, value);
		if (memcmp(value, zeros, sizeof(zeros)) && width++ == 0)
			first = bit;
	}
	if (width)
		printf("%s %d %d\n", name, first, width);
}

int main(void)
{
#define FIELD(name) print(#name, name);
#include "names.h"
	return 0;
}
