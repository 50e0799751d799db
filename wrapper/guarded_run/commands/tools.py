"""The option tables of launchers, and of the programs that only pass a command on."""

from guarded_run.commands.options import Tool

TORCHRUN = Tool(
    "torchrun",
    flags="help|h standalone module|m no-python run-path virtual-local-rank use-env",
    valued="nnodes nproc-per-node rdzv-backend rdzv-endpoint rdzv-id rdzv-conf max-restarts monitor-interval "
    "start-method event-log-handler role log-dir redirects|r tee|t local-ranks-filter node-rank master-addr "
    "duplicate-stdout-filters duplicate-stderr-filters master-port local-addr logs-specs numa-binding "
    "signals-to-handle shutdown-timeout",
)
ACCELERATE = Tool(
    "accelerate",
    flags="help|h quiet|q cpu multi-gpu tpu ipex enable-cpu-affinity dynamo-use-fullgraph dynamo-use-dynamic "
    "dynamo-use-regional-compilation use-deepspeed use-fsdp use-parallelism-config use-megatron-lm use-xpu "
    "same-network module|m no-python tpu-cluster no-tpu-cluster tpu-use-sudo downcast-bf16 debug "
    "fp8-use-autocast-during-eval",
    valued="config-file num-processes num-machines machine-rank main-process-ip main-process-port gpu-ids "
    "tee|t log-dir role",
)
DEEPSPEED = Tool(
    "deepspeed",
    flags="help|h module no-python no-local-rank no-ssh no-ssh-check force-multi save-pid elastic-training "
    "bind-cores-to-rank quiet|q",
    valued="hostfile|H include|i exclude|e num-nodes num-gpus|num-accelerators master-port master-addr "
    "node-rank launcher launcher-args enable-each-rank-log venv-script autotuning",
)
OPEN_MPI = Tool(
    "openmpi",
    style="words",
    flags="allow-run-as-root bind-to-core bind-to-socket bycore bynode byslot continuous d debug debug-devel "
    "debug-daemons debug-daemons-file disable-recovery display-allocation display-devel-map display-map "
    "display-topo do-not-launch do-not-resolve enable-recovery get-stack-traces index-argv-by-rank "
    "leave-session-attached merge-stderr-to-stdout nolocal nooversubscribe noprefix novm oversubscribe "
    "pernode quiet|q report-bindings report-child-jobs-separately report-state-on-timeout preload-binary|s "
    "set-cwd-to-session-dir show-progress tag-output timestamp-output use-hwthread-cpus verbose|v version|V "
    "xml",
    valued="np|n|c npernode|N npersocket map-by rank-by bind-to ppr host|H hostfile|machinefile rankfile|rf "
    "x wdir|wd output-filename output app launch-agent prefix path preload-files timeout stdin",
    pairs="mca gmca omca prtemca pmixmca gpmixmca",
)
MPICH = Tool(
    "mpich",
    style="words",
    flags="prepend-rank|l genvall genvnone envall envnone verbose|v print-all-exitcodes enable-x disable-x "
    "disable-auto-cleanup ordered-output print-rank-map rr no-transfer line-buffer",
    valued="np|n ppn|perhost|grr host|hosts hostfile|f|machinefile|machine wdir|gwdir outfile-pattern "
    "errfile-pattern prepend-pattern genvlist envlist launcher launcher-exec bootstrap iface configfile "
    "cpu-bind depth|d",
    pairs="genv env",
)
SRUN = Tool(
    "srun",
    flags="bcast compress contiguous disable-status|X exact exclusive help|h hold|H immediate|I label|l "
    "kill-on-bad-exit|K multi-prog nice no-allocate|Z no-kill|k overcommit|O overlap oversubscribe|s "
    "preserve-env|E propagate pty quiet|Q quit-on-interrupt reboot resv-ports send-libs spread-job test-only "
    "unbuffered|u use-min-nodes verbose|v version|V x11 get-user-env requeue container-writable "
    "container-mount-home container-remap-root container-entrypoint container-readonly",
    valued="account|A array|a begin|b chdir|D clusters|M constraint|C core-spec|S cpus-per-task|c "
    "dependency|d distribution|m epilog error|e exclude|x export extra-node-info|B gpus|G gpus-per-node "
    "gpus-per-task gres input|i job-name|J licenses|L mem nodefile|F nodelist|w nodes|N ntasks|n "
    "ntasks-per-node|tasks-per-node ntasks-per-gpu output|o partition|p prolog qos|q relative|r task-epilog "
    "task-prolog threads|T time|t wait|W",
)
PYTHON = Tool("python", valued="m c W X check-hash-based-pycs")
SHELL = Tool("shell", flags="c e x u i login|l noprofile norc posix", valued="o O rcfile init-file")
ENV = Tool("env", flags="ignore-environment|i null|0 debug|v", valued="unset|u chdir|C split-string|S")
_UV = Tool(
    "uv",
    flags="all-extras all-groups no-dev dev locked frozen isolated active exact offline quiet|q verbose|v "
    "module|m script|s all-packages refresh upgrade|U reinstall no-cache|n native-tls managed-python",
    valued="with|w with-requirements with-editable python|p extra group package project chdir|directory "
    "env-file",
)
_CONDA = Tool("conda", flags="live-stream dev verbose|v", valued="name|n prefix|p chdir|cwd root-prefix|r")
_CONTAINER = Tool(
    "container",
    flags="nv nvccli rocm cleanenv|e contain|c containall|C fakeroot|f writable|w writable-tmpfs compat "
    "userns|u ipc|i pid|p",
    valued="bind|B env env-file home|H overlay|o chdir|pwd|cwd scratch|S workdir|W",
    operands=1,
)
_GUARD = Tool("guarded-run", flags="observe resumable allow-tuning stop-on-nan", valued="cleanup")

MPI_COMMANDS = ("mpirun", "mpiexec", "orterun", "prterun")
SHELLS = ("bash", "sh", "dash", "zsh", "ksh")
LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "openmpi", "mpich", "srun")
SPAWNERS = ("torchrun", "accelerate", "deepspeed")  # they count their own ranks, and own the port

# By the command's name, or a Python module's, followed by the subcommand if there is one.
TOOLS = {
    "torchrun": TORCHRUN,
    "torch.distributed.run": TORCHRUN,
    "torch.distributed.launch": TORCHRUN,
    "tune run": TORCHRUN,
    "accelerate launch": ACCELERATE,
    "accelerate-launch": ACCELERATE,
    "accelerate.commands.launch": ACCELERATE,
    "accelerate.commands.accelerate_cli launch": ACCELERATE,
    "deepspeed": DEEPSPEED,
    "ds": DEEPSPEED,
    "deepspeed.launcher.runner": DEEPSPEED,
    "srun": SRUN,
    "env": ENV,
    "uv run": _UV,
    "conda run": _CONDA,
    "mamba run": _CONDA,
    "micromamba run": _CONDA,
    "poetry run": Tool("poetry"),
    "pdm run": Tool("pdm"),
    "pipenv run": Tool("pipenv"),
    "pixi run": Tool("pixi", flags="frozen locked", valued="environment|e manifest-path"),
    "apptainer exec": _CONTAINER,
    "singularity exec": _CONTAINER,
    "guarded-run": _GUARD,
    "guarded_run": _GUARD,
    "exec": Tool("exec", valued="a"),
    "command": Tool("command"),
    "nohup": Tool("nohup"),
    "setsid": Tool("setsid", flags="wait|w fork|f"),
    "time": Tool("time", flags="verbose|v portability|p", valued="format|f output|o"),
    "nice": Tool("nice", valued="adjustment|n"),
    "stdbuf": Tool("stdbuf", valued="input|i output|o error|e"),
    "timeout": Tool(
        "timeout", flags="preserve-status foreground", valued="signal|s kill-after|k", operands=1
    ),
    "taskset": Tool("taskset", flags="cpu-list|c", operands=1),
    "numactl": Tool("numactl", flags="localalloc|l", valued="interleave|i membind|m cpunodebind|N C"),
}
