package shmem

import "github.com/mlx5/mlx5/internal/mmio"

// Comparison relates a word, on the left, to a value.
type Comparison uint8

// The kinds of Comparison.
const (
	Equal Comparison = iota
	NotEqual
	Greater
	GreaterOrEqual
	Less
	LessOrEqual
)

func holds[T Integer](word T, comparison Comparison, value T) bool {
	switch comparison {
	case Equal:
		return word == value
	case NotEqual:
		return word != value
	case Greater:
		return word > value
	case GreaterOrEqual:
		return word >= value
	case Less:
		return word < value
	}
	return word <= value
}

// Wait waits until a symmetric word on this PE compares with value as asked, and returns the word.
func Wait[T Integer](c *Context, word *T, comparison Comparison, value T) (T, error) {
	start := c.now()
	seen, _, err := compare(c, word, comparison, value, blocking)
	return seen, c.observed(start, "Wait", noTarget, sizeOf[T](), err)
}

// Test reports whether [Wait] would return at once. A loop around it should call
// [runtime.Gosched] where goroutines may outnumber cores.
func Test[T Integer](c *Context, word *T, comparison Comparison, value T) (bool, error) {
	start := c.now()
	_, met, err := compare(c, word, comparison, value, nonBlocking)
	return met, c.observed(start, "Test", noTarget, sizeOf[T](), err)
}

func compare[T Integer](c *Context, word *T, comparison Comparison, value T, mode mode) (seen T, met bool, err error) {
	if comparison > LessOrEqual {
		return 0, false, ErrArgument
	}
	if _, err := c.checkWords(addressOf(word), sizeOf[T](), 1); err != nil {
		return 0, false, err
	}
	met, err = c.until(mode, func() bool {
		seen = load(word)
		return holds(seen, comparison, value)
	})
	return seen, met, err
}

// until looks at memory that cards write, once or until it is as wanted.
func (c *Context) until(mode mode, wanted func() bool) (bool, error) {
	for w := (waiter{c: c}); !wanted(); {
		if mode == nonBlocking {
			return false, nil
		}
		if err := w.pause(); err != nil {
			return false, err
		}
	}
	mmio.Acquire()
	err := c.err() // a closed heap reads as zeros, which may be what was wanted
	return err == nil, err
}

// Condition says whether the word at an index has a value that is waited for. It can
// leave a word out by always being true of it for the All forms, and never for the others.
type Condition[T Integer] func(index int, word T) bool

// WaitAll waits until the condition has been true of each of some symmetric words on this PE.
func WaitAll[T Integer](c *Context, words []T, met Condition[T]) error {
	_, err := all(c, "WaitAll", words, met, blocking)
	return err
}

// TestAll reports whether the condition is true of all the words.
func TestAll[T Integer](c *Context, words []T, met Condition[T]) (bool, error) {
	return all(c, "TestAll", words, met, nonBlocking)
}

// WaitAny waits until the condition is true of a word, and returns the lowest such index, or -1 if there are no words.
func WaitAny[T Integer](c *Context, words []T, met Condition[T]) (index int, err error) {
	return first(c, "WaitAny", words, met, blocking)
}

// TestAny returns the lowest index at which the condition is true, or -1.
func TestAny[T Integer](c *Context, words []T, met Condition[T]) (index int, err error) {
	return first(c, "TestAny", words, met, nonBlocking)
}

// WaitSome waits until the condition is true of a word, and appends all such indexes to found.
func WaitSome[T Integer](c *Context, found []int, words []T, met Condition[T]) ([]int, error) {
	return some(c, "WaitSome", found, words, met, blocking)
}

// TestSome appends to found the indexes at which the condition is true.
func TestSome[T Integer](c *Context, found []int, words []T, met Condition[T]) ([]int, error) {
	return some(c, "TestSome", found, words, met, nonBlocking)
}

func watch[T Integer](c *Context, name string, words []T, mode mode, wanted func() bool) (met bool, err error) {
	start := c.now()
	if _, err = c.checkWords(startOf(words), sizeOf[T](), len(words)); err == nil {
		met, err = c.until(mode, func() bool { return len(words) == 0 || wanted() })
	}
	return met, c.observed(start, name, noTarget, len(words)*sizeOf[T](), err)
}

func all[T Integer](c *Context, name string, words []T, met Condition[T], mode mode) (bool, error) {
	next := 0
	return watch(c, name, words, mode, func() bool {
		for next < len(words) && met(next, load(&words[next])) {
			next++
		}
		return next == len(words)
	})
}

func first[T Integer](c *Context, name string, words []T, met Condition[T], mode mode) (int, error) {
	index := -1
	_, err := watch(c, name, words, mode, func() bool {
		for i := range words {
			if met(i, load(&words[i])) {
				index = i
				break
			}
		}
		return index >= 0
	})
	return index, err
}

func some[T Integer](c *Context, name string, found []int, words []T, met Condition[T], mode mode) ([]int, error) {
	before := len(found)
	_, err := watch(c, name, words, mode, func() bool {
		for i := range words {
			if met(i, load(&words[i])) {
				found = append(found, i)
			}
		}
		return len(found) > before
	})
	return found, err
}
