package wire

import "hash/crc32"

// invariantCRC covers a packet whose headers, up to and including the base transport
// header, have been copied to masked with ones in the fields that switches may change.
func invariantCRC(masked, rest []byte) uint32 {
	masked[len(masked)-BTHSize+4] = 0xff
	// By table, because crc32.Update would move the caller's copy to the heap.
	crc := ^uint32(0)
	for _, b := range masked {
		crc = crc32.IEEETable[byte(crc)^b] ^ crc>>8
	}
	return crc32.Update(^crc, crc32.IEEETable, rest)
}

// maskGlobal hides the traffic class, flow label and hop limit of a GRH or IPv6 header.
func maskGlobal(header []byte) {
	be.PutUint32(header, be.Uint32(header)|(1<<28-1))
	header[7] = 0xff
}

var variantTable = func() (table [256]uint16) {
	const polynomial = 0xd008 // 0x100b, low bit first
	for i := range table {
		crc := uint16(i)
		for range 8 {
			crc = crc>>1 ^ polynomial*(crc&1)
		}
		table[i] = crc
	}
	return table
}()

func variantCRC(packet []byte) uint16 {
	crc := ^uint16(0)
	for _, b := range packet {
		crc = variantTable[byte(crc)^b] ^ crc>>8
	}
	return ^crc
}
