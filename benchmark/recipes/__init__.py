"""One recipe for each table of results. Each trains what is missing, and then writes its table and figures."""
