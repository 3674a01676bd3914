//! The RuntimeDefault profile: every call that we have reviewed, less those that reach beyond a container.

use rustix::thread::CapabilitySet as Caps;

use super::{ALLOW, Comparison, Condition, Policy, Rule, compile, fail_with};

/// The newest call reviewed for the lists below.
const NEWEST: &str = "removexattrat";

/// Obsolete, not namespaced, or a frequent way into the kernel.
const NEVER: &str = "_sysctl add_key afs_syscall bdflush break create_module ftime get_kernel_syms getpmsg gtty idle \
    io_uring_enter io_uring_register io_uring_setup kexec_file_load kexec_load keyctl lock migrate_pages move_pages \
    mpx nfsservctl oldfstat oldlstat oldolduname oldstat olduname pciconfig_iobase pciconfig_read pciconfig_write \
    pivot_root prof profil putpmsg query_module request_key security stty swapoff swapon sysfs tuxcall ulimit uselib \
    userfaultfd ustat vm86 vm86old vserver";

/// Calls allowed only with one of these capabilities.
const GUARDED: [(Caps, &str); 13] = [
    (
        Caps::SYS_ADMIN,
        "fanotify_init fsconfig fsmount fsopen fspick lookup_dcookie lsm_get_self_attr lsm_list_modules \
         lsm_set_self_attr mount mount_setattr move_mount open_tree quotactl quotactl_fd setdomainname sethostname \
         setns umount umount2 unshare",
    ),
    (Caps::SYS_ADMIN.union(Caps::BPF), "bpf"),
    (Caps::SYS_ADMIN.union(Caps::PERFMON), "perf_event_open"),
    (Caps::SYS_ADMIN.union(Caps::SYSLOG), "syslog"),
    (Caps::DAC_READ_SEARCH, "open_by_handle_at"),
    (Caps::SYS_BOOT, "reboot"),
    (Caps::SYS_MODULE, "delete_module finit_module init_module"),
    (Caps::SYS_NICE, "get_mempolicy mbind set_mempolicy set_mempolicy_home_node"),
    (Caps::SYS_PACCT, "acct"),
    (Caps::SYS_PTRACE, "kcmp pidfd_getfd process_madvise"),
    (Caps::SYS_RAWIO, "ioperm iopl"),
    (Caps::SYS_TIME, "clock_settime clock_settime64 settimeofday stime"),
    (Caps::SYS_TTY_CONFIG, "vhangup"),
];

const NEW_NAMESPACES: i32 = libc::CLONE_NEWNS
    | libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET;

/// Linux, 32-bit Linux, each with the 2.6 version string, and the query.
const PERSONALITIES: [u64; 5] = [0, 8, 0x2_0000, 0x2_0008, 0xffff_ffff];

/// The default filter for a process that holds these capabilities.
pub fn default_filter(capabilities: u64) -> Vec<u64> {
    let held = Caps::from_bits_retain(capabilities);
    let deny = fail_with(libc::EPERM);
    let always = |call, action| Rule { call, conditions: Vec::new(), action };
    let when_first = |call, mask: u64, value: u64, action| {
        let condition = Condition { index: 0, op: Comparison::MaskedEqual, value: mask, value_two: value };
        Rule { call, conditions: vec![condition], action }
    };
    // The kernel reads these arguments as 32 bits, so the upper half must not sway the verdict.
    let int = u64::from(u32::MAX);
    let mut rules = vec![when_first("socket", int, libc::AF_VSOCK as u64, deny)];
    rules.extend(PERSONALITIES.map(|personality| when_first("personality", int, personality, ALLOW)));
    rules.push(always("personality", deny));
    if !held.contains(Caps::SYS_ADMIN) {
        rules.extend([when_first("clone", NEW_NAMESPACES as u64, 0, ALLOW), always("clone", deny)]);
        // A filter cannot read the flags of clone3. This answer makes a libc use clone.
        rules.push(always("clone3", fail_with(libc::ENOSYS)));
    }
    let unguarded = GUARDED.iter().filter(|(needed, _)| !held.intersects(*needed)).map(|(_, calls)| *calls);
    rules.extend(unguarded.chain([NEVER]).flat_map(str::split_whitespace).map(|call| always(call, deny)));
    compile::compile(&Policy { default: ALLOW, rules, known: vec![NEWEST] })
}
