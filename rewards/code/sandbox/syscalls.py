"""The system calls that the filter knows, each as `name:number on x86_64:number on aarch64`."""

MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
"""The value by which the kernel names each machine's 64-bit calling convention."""

ALLOWED = """
read:0:63 write:1:64 readv:19:65 writev:20:66 pread64:17:67 pwrite64:18:68 preadv:295:69 pwritev:296:70 preadv2:327:286
pwritev2:328:287 lseek:8:62 close:3:57 close_range:436:436 dup:32:23 dup2:33: dup3:292:24 pipe:22: pipe2:293:59
sendfile:40:71 fsync:74:82 fdatasync:75:83 flock:73:32 ftruncate:77:46 fadvise64:221:223 memfd_create:319:279
eventfd2:290:19 stat:4: fstat:5:80 lstat:6: newfstatat:262:79 statx:332:291 statfs:137:43 fstatfs:138:44 access:21:
faccessat:269:48 faccessat2:439:439 readlink:89: readlinkat:267:78 getdents64:217:61 getcwd:79:17 chdir:80:49
fchdir:81:50 umask:95:166 creat:85: mkdir:83: mkdirat:258:34 mknod:133: mknodat:259:33 rmdir:84: rename:82:
renameat:264:38 renameat2:316:276 symlink:88: symlinkat:266:36 poll:7: ppoll:271:73 select:23: pselect6:270:72
epoll_create1:291:20 epoll_ctl:233:21 epoll_wait:232: epoll_pwait:281:22 sendto:44:206 recvfrom:45:207 sendmsg:46:211
recvmsg:47:212 shutdown:48:210 getsockname:51:204 getpeername:52:205 getsockopt:55:209 setsockopt:54:208 brk:12:214
mmap:9:222 munmap:11:215 mremap:25:216 mprotect:10:226 madvise:28:233 msync:26:227 futex:202:98 set_robust_list:273:99
set_tid_address:218:96 rseq:334:293 arch_prctl:158: rt_sigprocmask:14:135 rt_sigreturn:15:139 rt_sigpending:127:136
rt_sigsuspend:130:133 rt_sigtimedwait:128:137 sigaltstack:131:132 pause:34: restart_syscall:219:128 alarm:37:
getitimer:36:102 setitimer:38:103 timer_create:222:107 timer_settime:223:110 timer_delete:226:111 nanosleep:35:101
clock_nanosleep:230:115 clock_gettime:228:113 clock_getres:229:114 gettimeofday:96:169 time:201: times:100:153
execve:59:221 exit:60:93 exit_group:231:94 wait4:61:260 waitid:247:95 getpid:39:172 getppid:110:173 gettid:186:178
getpgid:121:155 getpgrp:111: getsid:124:156 getuid:102:174 geteuid:107:175 getgid:104:176 getegid:108:177
getresuid:118:148 getresgid:120:150 getgroups:115:158 getrlimit:97:163 setrlimit:160:164 getrusage:98:165
getpriority:140:141 sched_getaffinity:204:123 sched_getscheduler:145:120 sched_getparam:143:121 sched_yield:24:124
getcpu:309:168 getrandom:318:278 sysinfo:99:179 uname:63:160 landlock_restrict_self:446:446
"""
"""These change only the caller and what it holds, or Landlock checks them in every ABI version."""

RULED = """
open:2: openat:257:56 link:86: linkat:265:37 unlink:87: unlinkat:263:35 chmod:90: fchmod:91:52 fchmodat:268:53
utimensat:280:88 truncate:76:45 fallocate:285:47 listxattr:194:11 llistxattr:195:12 flistxattr:196:13 fcntl:72:25
ioctl:16:29 socket:41:198 socketpair:53:199 clone:56:220 fork:57: vfork:58: kill:62:129 tkill:200:130 tgkill:234:131
setsid:112:157 setpgid:109:154 prctl:157:167 prlimit64:302:261 setpriority:141:140 sched_setaffinity:203:122
seccomp:317:277 rt_sigaction:13:134
"""
"""The filter has a rule for each of these, or refuses it."""


def numbers(table: str, machine: str) -> dict[str, int]:
    """Returns the numbers of those of a table's calls that the machine has."""
    column, rows = 1 + list(MACHINES).index(machine), [entry.split(":") for entry in table.split()]
    return {row[0]: int(row[column]) for row in rows if row[column]}
