"""The bytes of Parquet: encoding row groups, joining them into files, and reading them back."""
