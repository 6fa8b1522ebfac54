// Package emu is an emulated ConnectX, for testing without a card.
//
// A [Card] implements [vfio.Device], and importing the package lets [vfio.Open] open
// the name "emu". It sees only what a card sees: configuration space, BAR accesses
// and mapped memory. It is stricter than firmware: what a card leaves undefined is
// recorded as a violation, which makes Close fail.
package emu

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/mlx5/mlx5/pkg/vfio"
)

var be = binary.BigEndian

// Config describes a card. The zero Config is a ConnectX-6 Dx cabled to nothing.
type Config struct {
	Profile string           // "cx6dx" (the default), "cx4lx", "vf" or "ib"
	Seed    uint64           // of object numbers, command order, losses and junk in unused fields
	MAC     net.HardwareAddr // random by default; a VF reports zeros unless this is set

	LAN  *LAN    // joins a network in this process
	Dir  string  // joins the network of unix datagram sockets in a folder, which is made if need be
	Loss float64 // the share of frames that the card drops instead of sending, from 0 to 1

	InfiniBand

	// AckTimeout is the least that a queue pair waits for its peer, whatever its driver
	// asks for. It lets a program with a fixed timeout outwait a peer on a busy machine.
	AckTimeout time.Duration

	CommandLatency time.Duration // of every firmware command; commands overlap
	PageSize       int           // of the IOMMU; the host's by default
	MemlockLimit   int           // most bytes mapped at once; 0 for no limit

	// NoUMRResize sets umr_modify_entity_size_disabled, as some firmware does. Linux then
	// describes a region in CREATE_MKEY, instead of filling in a blank key afterwards.
	NoUMRResize bool

	// Manual stops the data path from moving outside [Card.Step]. Commands still run by themselves.
	Manual bool

	// Trace is told of each command when it ends. It must not call the card or keep the slices.
	Trace func(Command)
}

// Card is an emulated PCI function. Its methods are safe from any goroutine.
type Card struct {
	config  Config
	profile *profile
	mac     [6]byte
	guid    uint64
	born    time.Time
	wake    chan struct{}
	stopped chan struct{}
	inbox   *frameQueue
	cable   cable
	ib      *infiniBand // nil on an Ethernet card

	mu         sync.Mutex
	now        time.Duration // since born, as of this pass
	random     *rand.Rand
	closed     bool
	pristine   bool // reset, and not enabled since
	pci        configSpace
	iommu      addressSpace
	windows    []window
	interrupts []*os.File
	stats      Stats
	violations []error
	refusals   []error
	payload    []byte // scratch for the packet being sent
	frame      []byte
	padded     [shortestFrame]byte
	portCounts portCounters
	faults     faults

	settings     portSettings
	surroundings surroundings

	firmware // all that a reset forgets
}

func init() {
	vfio.Register("emu", func(name vfio.Name) (vfio.Device, error) {
		config, err := ParseConfig(name)
		if err != nil {
			return nil, err
		}
		card, err := New(config)
		if err != nil {
			return nil, err
		}
		return card, nil
	})
}

// ParseConfig reads a name of the form emu[:PROFILE][,lan=DIR][,loss=SHARE][,mac=MAC][,seed=N][,acktimeout=DURATION],
// and the settings of [InfiniBand].
func ParseConfig(name vfio.Name) (Config, error) {
	config := Config{Profile: name.Model, Dir: name.Settings["lan"]}
	err := cmp.Or(name.CheckSettings("lan", "loss", "mac", "seed", "acktimeout", "ibsim", "sm", "sma"), config.parse(name))
	if err != nil {
		return config, err
	}
	if text, ok := name.Settings["loss"]; ok {
		number, percent := strings.CutSuffix(text, "%")
		if config.Loss, err = strconv.ParseFloat(strings.TrimSpace(number), 64); err != nil {
			return config, badSetting("loss", text, "a share such as 0.01 or 1%")
		}
		if percent {
			config.Loss /= 100
		}
	}
	if text, ok := name.Settings["mac"]; ok {
		if config.MAC, err = net.ParseMAC(text); err != nil {
			return config, badSetting("mac", text, "an address such as 02:00:00:00:00:01")
		}
	}
	if text, ok := name.Settings["acktimeout"]; ok {
		if config.AckTimeout, err = time.ParseDuration(text); err != nil {
			return config, badSetting("acktimeout", text, "a time such as 5s")
		}
	}
	if text, ok := name.Settings["seed"]; ok {
		if config.Seed, err = strconv.ParseUint(text, 0, 64); err != nil {
			return config, badSetting("seed", text, "a whole number")
		}
	}
	return config, nil
}

func badSetting(key, text, want string) error {
	return &vfio.SettingError{Key: key, Problem: fmt.Sprintf("%q is not %s", text, want)}
}

func (config *Config) check() error {
	switch {
	case profiles[config.Profile] == nil:
		return &vfio.NameError{Text: "emu:" + config.Profile, Problem: "no such profile; the profiles are " + strings.Join(slices.Sorted(maps.Keys(profiles)), ", ")}
	case config.MAC != nil && (len(config.MAC) != 6 || isMulticast(config.MAC)):
		return fmt.Errorf("emu: %v is not a unicast Ethernet address", config.MAC)
	case config.LAN != nil && config.Dir != "":
		return errors.New("emu: a card has one port, so give either LAN or Dir")
	case !(config.Loss >= 0 && config.Loss <= 1):
		return fmt.Errorf("emu: loss %v is not between 0 and 1", config.Loss)
	case config.PageSize < cardPage || config.PageSize&(config.PageSize-1) != 0:
		return fmt.Errorf("emu: page size %d is not a power of two of at least %d", config.PageSize, cardPage)
	case config.CommandLatency < 0 || config.MemlockLimit < 0:
		return errors.New("emu: negative command latency or memlock limit")
	}
	return nil
}

// New powers a card on.
func New(config Config) (*Card, error) {
	config.Profile = cmp.Or(strings.ToLower(config.Profile), "cx6dx")
	config.PageSize = cmp.Or(config.PageSize, os.Getpagesize())
	if err := config.check(); err != nil {
		return nil, err
	}
	c := &Card{
		config: config, profile: profiles[config.Profile], born: time.Now(),
		wake: make(chan struct{}, 1), stopped: make(chan struct{}),
		random: rand.New(rand.NewPCG(config.Seed, 0)), payload: make([]byte, maxFrame),
	}
	c.inbox, c.pci = newFrameQueue(c.wake), newConfigSpace(c.profile)
	mac := config.MAC
	if mac == nil { // not from the seed, which cards on one network may share
		mac = be.AppendUint64(nil, 2<<56|rand.Uint64()>>8)[:6]
	}
	c.guid = be.Uint64(slices.Concat(mac[:3], []byte{3, 0}, mac[3:]))
	if config.MAC != nil || !c.profile.virtual {
		c.mac = [6]byte(mac)
	}
	c.powerOn()
	err := c.startInfiniBand()
	if err != nil {
		return nil, err
	}
	if c.cable, err = plugIn(config, c.inbox); err != nil {
		return nil, errors.Join(err, c.stopInfiniBand())
	}
	go c.run()
	return c, nil
}

// Info implements [vfio.Device]. The IOMMU has 39 bits and x86's hole for interrupts.
func (c *Card) Info() vfio.Info {
	return vfio.Info{
		Name: "emu:" + c.config.Profile, Emulated: true, NUMANode: -1,
		BARSize: c.profile.barSize, Vectors: vectors, PageSize: c.config.PageSize, Ranges: usableIOVAs(),
	}
}

// lock also brings the card's clock up to date.
func (c *Card) lock() {
	c.mu.Lock()
	c.now = time.Since(c.born)
}

// maxReports bounds the violations and refusals that are kept.
const maxReports = 64

func (c *Card) violate(format string, args ...any) {
	if len(c.violations) < maxReports {
		c.violations = append(c.violations, fmt.Errorf("emu: violation: "+format, args...))
	}
}

// Violations returns the first things the driver did that a card leaves undefined.
func (c *Card) Violations() []error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.violations)
}

// Refusals says in words why the latest refused commands were refused. Firmware gives
// only a status and a syndrome. A refusal is not a violation.
func (c *Card) Refusals() []error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.refusals)
}

// Reset implements [vfio.Device].
func (c *Card) Reset() error {
	c.lock()
	defer c.mu.Unlock()
	if c.closed {
		return os.ErrClosed
	}
	c.reset()
	return nil
}

func (c *Card) reset() {
	c.powerOn()
	c.pristine = true
}

// Close implements [vfio.Device]. Its error names every violation and, unless the
// function was reset first, whatever the driver left mapped, lent or alive.
func (c *Card) Close() error {
	c.lock()
	if c.closed {
		c.mu.Unlock()
		return nil
	}
	c.closed = true
	problems := slices.Clone(c.violations)
	if left := c.leftovers(); len(left) > 0 && !c.pristine {
		problems = append(problems, fmt.Errorf("emu: left at close: %s", strings.Join(left, ", ")))
	}
	c.powerOn()
	c.iommu = addressSpace{}
	for _, f := range c.interrupts {
		_ = f.Close() // the driver may have closed it to wake a reader
	}
	c.windows, c.interrupts = nil, nil
	c.mu.Unlock()
	signal(c.wake)
	<-c.stopped
	return errors.Join(append(problems, c.stopInfiniBand(), c.cable.unplug())...)
}

func (c *Card) leftovers() []string {
	left := append(slices.Clone(c.abandoned), c.describeObjects()...)
	if n := len(c.pages.held); n > 0 {
		left = append(left, fmt.Sprintf("%d firmware pages", n))
	}
	if n := len(c.iommu.mappings); n > 0 {
		left = append(left, fmt.Sprintf("%d DMA mappings of %d bytes", n, c.iommu.bytes))
	}
	return left
}

// Stats is what a card has done since [New], and what it holds now. The looks that
// the emulator takes at doorbells, which a card would not need, are not counted.
type Stats struct {
	RegisterReads  uint64
	RegisterWrites uint64 // with doorbells; of stores that overwrite each other, one is seen
	Doorbells      uint64 // send doorbells alone

	DMAReads, DMAReadBytes   uint64
	DMAWrites, DMAWriteBytes uint64
	Interrupts, Commands     uint64

	FramesSent, FramesReceived uint64
	FramesLost                 uint64 // to Config.Loss and FrameFaults.Lose
	FramesDropped              uint64 // for size, a link that is down, or want of a receiver

	// Uses of the formats that line rate needs.
	StridedFrames, MultiPacketFrames, CompressedCompletions uint64

	Objects       map[string]int // live ones by kind, such as "QP", "CQ" and "mkey"; no entry is 0
	FirmwarePages int
	Mappings      int
	MappedBytes   uint64
}

// Stats returns the card's statistics.
func (c *Card) Stats() Stats {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := c.stats
	s.Objects, s.FirmwarePages = maps.Clone(c.live), len(c.pages.held)
	s.Mappings, s.MappedBytes = len(c.iommu.mappings), c.iommu.bytes
	return s
}
