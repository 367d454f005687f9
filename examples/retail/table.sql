-- The file's own columns. CustomerID is written as 17850.0, and is often empty.
CREATE TABLE retail_lines (
    "InvoiceNo" text,
    "StockCode" text,
    "Description" text,
    "Quantity" integer,
    "InvoiceDate" timestamp,
    "UnitPrice" numeric,
    "CustomerID" numeric,
    "Country" text
);
