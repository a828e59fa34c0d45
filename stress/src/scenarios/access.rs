//! Access control and information leaks: capabilities, namespaces, lockdown, uninitialised memory.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use sysprof_abi::{self as abi, Area, Ring, SysprofRingControl};

use super::stacks::chain;
use crate::session::{self, AREA_BYTES, DEVICE, FAULTS, PROC_FILE, SWITCHES, TRACE_BYTES};
use crate::session::{Session, Settings, clock, errno};
use crate::sys::memory::{PAGE, Region};
use crate::sys::process::{self, Child};
use crate::sys::{self, forged_regs::Registers};
use crate::{Run, eventually, kernel};

const NOBODY: u32 = 65534;
const CAP_SYS_ADMIN: u64 = 1 << 21;
const CAP_PERFMON: u64 = 1 << 38;

fn assert_zero(words: &[AtomicU64], what: &str) {
    let found = words.iter().position(|word| word.load(Relaxed) != 0);
    assert_eq!(found, None, "a stray word in {what}");
}

/// Returns whether `word` is in the kernel's direct map, `vmalloc` area, text or modules.
fn is_kernel_address(word: u64) -> bool {
    (0xff10_0000_0000_0000..0xffff_fe00_0000_0000).contains(&word)
        || (0xffff_ffff_8000_0000..0xffff_ffff_ff00_0000).contains(&word)
}

/// Samples this thread in user and kernel mode with `flags`. Returns the granted flags, and the
/// number of kernel addresses anywhere in the rings.
fn kernel_addresses(flags: u32) -> (u32, usize) {
    let settings = Settings::this_thread(&[SWITCHES, clock(1000)]).flags(flags);
    let mut session = Session::started(&settings);
    let mut in_kernel = [0, 0];
    eventually("samples in the kernel", || {
        kernel::read("/proc/self/status");
        session.drain(|trace| {
            let sample = &trace.sample;
            in_kernel[usize::from(sample.event)] += sample.flags & abi::SAMPLE_IN_KERNEL;
            in_kernel = in_kernel.map(|count| count.min(20));
        });
        in_kernel == [20, 20]
    });
    session.stop();
    let words = session.rings.iter().flat_map(|(ring, _)| ring.words());
    let found = words.filter(|word| is_kernel_address(word.load(Relaxed)));
    (session.config.flags, found.count())
}

/// Fills free memory with ones, then checks that the kernel module exposes only zeros in the unused
/// words of its rings and traces (raw samples).
pub fn uninitialised(_: &Run) -> String {
    Region::new(16 << 10).fill(std::iter::repeat(!0));

    let mut session = Session::new(&Settings::this_thread(&[FAULTS]).stack(4096)).unwrap();
    for (ring, _) in &session.rings {
        assert_zero(ring.words(), "a new ring");
    }
    session::start(&session.file).unwrap();
    // The stack is shorter than the maximum stack copy.
    let stack = Region::populated(1);
    let frames = &stack.words()[500..];
    let traces = session.fault_with(chain(frames, 2, 1, 0));
    let expected: Vec<u64> = frames.iter().map(|word| word.load(Relaxed)).collect();
    assert_eq!(traces[0].payload, expected);
    assert_eq!(session.fault_with(Registers::default())[0].payload, []);
    session.stop();
    let control_end = abi::CONTROL_OFFSET + size_of::<SysprofRingControl>();
    for (cpu, (region, _)) in session.rings.iter().enumerate() {
        let (words, ring) = (region.words(), Ring::new(region.words()).unwrap());
        let control = &words[abi::CONTROL_OFFSET / 8..control_end / 8];
        assert_zero(&words[abi::AREA_WORDS..abi::CONTROL_OFFSET / 8], "a gap");
        assert_zero(&words[control_end / 8..abi::PAYLOAD_OFFSET / 8], "a gap");
        assert_zero(&control[4..16], "the reserved counts");
        for sample in control[16..].chunks(16) {
            assert_zero(&sample[10..], "a sample's unused fields");
        }
        assert!(session.produced_on(cpu) <= 256, "a slot was used twice");
        for trace in (0..256).map(|number| ring.area.trace(number)) {
            // `room` is the trace's whole address array.
            assert_zero(&trace.room()[trace.addresses().len()..], "a trace");
        }
    }

    // The same for classic (sysprof 1.x) sessions, through `mmap` and through `read`.
    let bytes = AREA_BYTES.next_multiple_of(PAGE);
    let classic = Region::read_only(&File::open(DEVICE).unwrap(), 0, bytes).unwrap();
    assert_zero(&classic.words()[abi::AREA_WORDS..], "the area's last page");
    let mut file = File::open(PROC_FILE).unwrap();
    for _ in 0..20 {
        let mut trace = [0xaa; TRACE_BYTES];
        eventually("a trace", || sys::poll(file.as_raw_fd(), 0));
        assert_eq!(file.read(&mut trace).unwrap(), TRACE_BYTES);
        let used = 16 + 8 * usize::from(u16::from_le_bytes([trace[8], trace[9]]));
        let mut unused = trace[10..16].iter().chain(&trace[used..]);
        assert!(unused.all(|&byte| byte == 0));
    }
    let mut words = classic.words().iter();
    assert!(!words.any(|word| is_kernel_address(word.load(Relaxed))));
    assert_eq!(kernel_addresses(0), (0, 0));
    "rings, gaps, payloads and reads".into()
}

/// Checks that a PID namespace sees only its own tasks, with namespace-local IDs.
fn in_pid_namespace(outsider: u32) {
    let classic = Region::read_only(&File::open(DEVICE).unwrap(), 0, AREA_BYTES).unwrap();
    let mut session = Session::started(&Settings::system(&[clock(500), SWITCHES]));
    let (area, mut seen) = (Area::new(classic.words()).unwrap(), 0);
    eventually("samples of process 1", || {
        seen += session.drain(|trace| assert_eq!((trace.pid, trace.sample.tid), (1, 1)));
        seen > 200 && area.trace(5).pid() != 0
    });
    assert!((0..256).all(|slot| matches!(area.trace(slot).pid(), 0 | 1)));
    let settings = Settings::threads(&[outsider], &[FAULTS]);
    assert_eq!(errno(Session::new(&settings)), libc::ESRCH);
}

/// Checks which users, capabilities and namespaces may open the device and the `/proc` file.
pub fn users(_: &Run) -> String {
    let expect = |status, change: &dyn Fn()| {
        Child::fork(|| {
            change();
            let found = [DEVICE, PROC_FILE].map(|path| errno(File::open(path)));
            assert_eq!(found, [status; 2]);
        })
        .join();
    };
    expect(libc::EACCES, &|| process::become_user(NOBODY, 0));
    expect(libc::EACCES, &|| process::become_user(NOBODY, CAP_PERFMON));
    expect(libc::EPERM, &|| process::become_user(0, 0));
    // Even with world-accessible file modes, `open` still requires the capability.
    let _held = [DEVICE, PROC_FILE].map(|path| {
        fs::set_permissions(path, fs::Permissions::from_mode(0o666)).unwrap();
        File::open(path).unwrap()
    });
    expect(libc::EPERM, &|| process::become_user(NOBODY, 0));
    expect(libc::EPERM, &|| process::unshare(libc::CLONE_NEWUSER));
    expect(0, &|| process::become_user(NOBODY, CAP_PERFMON));
    expect(0, &|| process::become_user(NOBODY, CAP_SYS_ADMIN));

    let outsider = Child::repeat(std::hint::spin_loop);
    Child::fork(|| {
        process::unshare(libc::CLONE_NEWPID);
        Child::fork(|| in_pid_namespace(outsider.pid as u32)).join();
    })
    .join();
    outsider.kill();
    "users, capabilities, a user namespace and a pid namespace".into()
}

/// Checks that no kernel address reaches a ring under kernel lockdown.
pub fn lockdown(_: &Run) -> String {
    let (granted, before) = kernel_addresses(abi::CONFIG_KERNEL);
    assert!(granted == abi::CONFIG_KERNEL && before > 0);
    kernel::write("/sys/kernel/security/lockdown", "confidentiality");
    assert_eq!(kernel_addresses(abi::CONFIG_KERNEL), (0, 0));
    format!("{before} kernel addresses before, none after")
}
