package main

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
)

// The table is an array of buckets, and a key's hash picks its bucket. A slot holds a
// checksum of the rest (4 bytes), the key's length (1), the value's (1), the key and the value.
// A read can meet a write half-way, which the checksum shows. An empty slot is all zeros.
const (
	slotSize, slotHeader = 256, 6
	bucketSize           = 8 * slotSize
)

var (
	errNotFound = errors.New("no such key")
	errFull     = errors.New("the key's bucket is full")
	errTorn     = errors.New("the slot's checksum is wrong")
)

func bucketAt(key string, tableSize int64) int64 {
	return int64(crc32.ChecksumIEEE([]byte(key))) % (tableSize / bucketSize) * bucketSize
}

func encode(key, value string) ([]byte, error) {
	if key == "" || len(key)+len(value) > slotSize-slotHeader {
		return nil, fmt.Errorf("a key must not be empty, and with its value can have %d bytes", slotSize-slotHeader)
	}
	slot := make([]byte, slotSize)
	slot[4], slot[5] = byte(len(key)), byte(len(value))
	copy(slot[slotHeader:], key+value)
	binary.BigEndian.PutUint32(slot, crc32.ChecksumIEEE(slot[4:]))
	return slot, nil
}

// decode returns no key for an empty slot.
func decode(slot []byte) (key, value string, err error) {
	keyEnd := slotHeader + int(slot[4])
	switch end := keyEnd + int(slot[5]); {
	case [slotSize]byte(slot) == [slotSize]byte{}:
		return "", "", nil
	case end > slotSize || keyEnd == slotHeader || binary.BigEndian.Uint32(slot) != crc32.ChecksumIEEE(slot[4:]):
		return "", "", errTorn
	default:
		return string(slot[slotHeader:keyEnd]), string(slot[keyEnd:end]), nil
	}
}

// find returns a key's slot and value. With errNotFound, it returns any free slot.
func find(bucket []byte, key string) (slot []byte, value string, err error) {
	for ; len(bucket) > 0; bucket = bucket[slotSize:] {
		slot = bucket[:slotSize]
		switch found, value, torn := decode(slot); {
		case torn != nil:
			err = torn
		case found == "":
			return slot, "", cmp.Or(err, errNotFound)
		case found == key:
			return slot, value, nil
		}
	}
	return nil, "", cmp.Or(err, errNotFound)
}
