import os

from hypothesis import settings

from trainprint.offline import switch_off_telemetry

switch_off_telemetry()
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
for variable in ("CI", "TRAINPRINT_STORE", "PREFECT_API_URL"):
    os.environ.pop(variable, None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
