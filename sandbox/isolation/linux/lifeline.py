from sandbox.isolation.linux.kill_switch import KillSwitch

Lifeline = KillSwitch
