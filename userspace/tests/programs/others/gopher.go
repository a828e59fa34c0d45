// Go workload with a frameless leaf, an inlined caller, and cgo code on another stack.
package main

/*
#cgo CFLAGS: -O1 -fno-omit-frame-pointer -I${SRCDIR}/..
#include "work.h"
static int fault_count(void) { return faults; }
static NOINLINE void c_leaf(void) { FAULT_OR_SPIN(1); }
*/
import "C"

import (
	"runtime"
	"unsafe"
)

//go:noinline
func leaf(page *byte) { *page = 1 }

func inlined(page *byte) { leaf(page) }

//go:noinline
func work() {
	for left := C.fault_count(); left > 0; left-- {
		inlined((*byte)(unsafe.Pointer(C.fresh_page())))
		C.c_leaf()
	}
}

// Lock the thread so that C code always runs on the prefaulted stack.
func init() { runtime.LockOSThread() }

func main() { work() }
