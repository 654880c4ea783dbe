"""A raw NVMe drive: its read-only driver, and handing it over to that driver and back."""
