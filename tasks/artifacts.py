"""A verdict as artifacts in the Prefect UI."""

from prefect.artifacts import create_markdown_artifact, create_table_artifact

from trainprint.report.markdown import check_as_markdown
from trainprint.store.records import Check
from trainprint.store.store import Store


def publish_check(store: Store, check: Check) -> None:
    create_markdown_artifact(check_as_markdown(check), key="verdict", description=check.verdict)
    if check.expectations:
        rows = [{name: str(value) for name, value in outcome.items()} for outcome in check.expectations]
        create_table_artifact(rows, key="expectations", description="Great Expectations' results")
