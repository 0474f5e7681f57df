"""Why a training does not repeat: `explain` finds the operator, and `audit` the cure."""
