package emu

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strconv"
)

// A roster is the list of a network's InfiniBand cards, which they all share.
type roster interface {
	members() map[uint16]uint64          // GUIDs by LID
	claim(lid uint16, guid uint64) error // fs.ErrExist if the LID is taken
	release(lid uint16) error
}

// realManager is no LID. Its entry names the card on which a subnet manager runs.
const realManager = 0

func (l *LAN) members() map[uint16]uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return maps.Clone(l.guids)
}

func (l *LAN) claim(lid uint16, guid uint64) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.guids[lid] != 0 {
		return fs.ErrExist
	}
	if l.guids == nil {
		l.guids = map[uint16]uint64{}
	}
	l.guids[lid] = guid
	return nil
}

func (l *LAN) release(lid uint16) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.guids, lid)
	return nil
}

// folderRoster keeps each entry as a symbolic link to the GUID, which is made whole or not at all.
type folderRoster string

const rosterEntry = "lid-%d"

func (dir folderRoster) path(lid uint16) string {
	return filepath.Join(string(dir), fmt.Sprintf(rosterEntry, lid))
}

func (dir folderRoster) members() map[uint16]uint64 {
	found := map[uint16]uint64{}
	entries, _ := os.ReadDir(string(dir)) // a folder that has gone holds no members
	for _, entry := range entries {
		var lid uint16
		if _, err := fmt.Sscanf(entry.Name(), rosterEntry, &lid); err == nil {
			target, _ := os.Readlink(dir.path(lid))
			found[lid], _ = strconv.ParseUint(target, 16, 64)
		}
	}
	return found
}

func (dir folderRoster) claim(lid uint16, guid uint64) error {
	if err := os.MkdirAll(string(dir), 0o700); err != nil {
		return err
	}
	return os.Symlink(strconv.FormatUint(guid, 16), dir.path(lid))
}

func (dir folderRoster) release(lid uint16) error { return os.RemoveAll(dir.path(lid)) }
