"""A site's own action and schedd picker."""
