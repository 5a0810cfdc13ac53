"""Fit the dry run's constants, and show its error on published mlx-lm speeds."""

from mtplx.bench.dry_run.calibration import CONSULTED, FITTED, HELD_OUT, compare, fit

if __name__ == "__main__":
    for chip in FITTED:
        print(f"{chip}: {fit(chip)}")
    print("\n| Figures | Chip | Model | Published tok/s | Estimate | Error |")
    print("|---|---|---|---|---|---|")
    for use, figures in (("Fitted", FITTED), ("Consulted", CONSULTED), ("Held out", HELD_OUT)):
        for row in compare(figures):
            speeds = f"{row.published:.1f} | {row.estimated:.1f} | {row.error:+.1%}"
            print(f"| {use} | {row.chip} | {row.model} | {speeds} |")
