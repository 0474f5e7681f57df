from dataclasses import fields

from hypothesis import given, settings
from hypothesis import strategies as st

from trainprint.verdicts.rules import Evidence, Observed, decide

OBSERVED = {item.name: st.booleans() for item in fields(Observed)}
SPLIT = st.builds(Observed, **OBSERVED | {"replicas_agree": st.just(False)})
ANY = st.builds(Observed, **OBSERVED)
REST = {item.name: ... for item in fields(Evidence) if item.name not in ("run", "rerun")}


@settings(max_examples=300)
@given(
    st.builds(Evidence, run=SPLIT, rerun=st.none() | ANY, **REST) | st.builds(Evidence, run=ANY, rerun=SPLIT, **REST)
)
def test_replicas_that_disagree_never_pass(evidence):
    decision = decide(evidence)
    if decision is None:
        assert evidence.rerun is None and evidence.can_rerun
    else:
        assert decision.exit_code != 0
