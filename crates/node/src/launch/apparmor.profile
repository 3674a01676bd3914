# What an ordinary container may do. Capabilities and seccomp narrow it further.
profile skeg-default flags=(attach_disconnected, mediate_deleted) {
  file,
  capability,
  network,
  unix,
  umount,
  deny mount,

  # Signals and tracing stay among containers, but the host may reach in.
  signal (receive),
  signal (send) peer=skeg-default,
  ptrace (readby, tracedby),
  ptrace (read, trace) peer=skeg-default,

  # The kernel's own controls, should they ever be mounted writable.
  deny /proc/{kcore,sysrq-trigger} rwlk,
  deny /proc/sys/{abi,debug,dev,fs,user,vm}/** w,
  deny /proc/sys/kernel/{core_pattern,hotplug,modprobe,poweroff_cmd,sysrq} w,
  deny /sys/{block,bus,class,dev,devices,kernel,module,power}/** w,
  deny /sys/{firmware,kernel/security,devices/virtual/powercap}/** rwlk,
}
