// A leaf with no frame, an inlined caller, and C code on another stack.
package main

/*
#cgo CFLAGS: -O1 -fno-omit-frame-pointer
__attribute__((noinline)) void c_leaf(void) { for (volatile int left = 200000; left > 0; left--) continue; }
*/
import "C"

import (
	"os"
	"strconv"
	"syscall"
)

var sink int

//go:noinline
func leaf() {
	for i := 0; i < 200000; i++ {
		sink += i
	}
}

func inlined() { leaf() }

func seconds() float64 {
	var usage syscall.Rusage
	syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return float64(usage.Utime.Nano()) / 1e9
}

//go:noinline
func work(limit float64) {
	for seconds() < limit {
		inlined()
		C.c_leaf()
	}
}

func main() {
	limit, _ := strconv.ParseFloat(os.Getenv("WORK"), 64)
	work(limit)
}
