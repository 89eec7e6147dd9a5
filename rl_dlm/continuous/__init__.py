"""DSL and CRoCoDiL. They build on models, rollout and estimators, which never import them."""
