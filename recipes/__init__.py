"""How the heads in model_packs/ are made. docs/shipped-heads.md has the commands."""
