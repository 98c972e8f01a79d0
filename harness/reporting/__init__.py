"""Pages, plots and exports. They are read from records and job directories; no model runs here."""
