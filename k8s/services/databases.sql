-- Runs once, on an empty volume. Optuna and MLflow cannot share a database, because they store
-- their schema versions in tables of the same name.
\getenv optuna_password OPTUNA_DATABASE_PASSWORD
\getenv mlflow_password MLFLOW_DATABASE_PASSWORD
-- A statement that fails would otherwise be logged with its password.
SET log_min_error_statement = panic;
CREATE ROLE optuna LOGIN PASSWORD :'optuna_password';
CREATE ROLE mlflow LOGIN PASSWORD :'mlflow_password';
CREATE DATABASE optuna OWNER optuna;
CREATE DATABASE mlflow OWNER mlflow;
CREATE DATABASE mlflow_users OWNER mlflow;
REVOKE ALL ON DATABASE optuna, mlflow, mlflow_users FROM PUBLIC;
