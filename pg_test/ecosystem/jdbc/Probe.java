import java.nio.file.Files;
import java.nio.file.Path;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Types;
import java.time.OffsetDateTime;
import java.util.ArrayList;
import java.util.HexFormat;
import java.util.List;
import java.util.UUID;
import org.postgresql.PGResultSetMetaData;

/**
 * Usage: Probe URL FILE. Each line of the file is a query and its parameters, as kind:value, between tabs.
 * For each it prints the formats in which the columns came, then the first row or the SQLSTATE.
 */
public class Probe {
    public static void main(String[] arguments) throws Exception {
        try (Connection connection = DriverManager.getConnection(arguments[0])) {
            connection.setReadOnly(true);
            connection.setAutoCommit(false);
            for (String line : Files.readAllLines(Path.of(arguments[1]))) {
                try {
                    System.out.println(answer(connection, line.split("\t")));
                } catch (SQLException error) {
                    System.out.println("\tERROR " + error.getSQLState());
                }
                connection.rollback();
            }
        }
    }

    static String answer(Connection connection, String[] fields) throws SQLException {
        if (fields[0].equals("remarks")) {
            try (ResultSet found = fields[1].equals("function")
                    ? connection.getMetaData().getFunctions(null, null, fields[2])
                    : connection.getMetaData().getTables(null, null, fields[2], null)) {
                return "\t" + (found.next() ? found.getString("REMARKS") : "");
            }
        }
        try (PreparedStatement statement = connection.prepareStatement(fields[0])) {
            for (int number = 1; number < fields.length; number++) {
                bind(statement, number, fields[number].split(":", 2));
            }
            try (ResultSet rows = statement.executeQuery()) {
                rows.next();
                StringBuilder formats = new StringBuilder();
                List<String> cells = new ArrayList<>();
                for (int column = 1; column <= rows.getMetaData().getColumnCount(); column++) {
                    formats.append(((PGResultSetMetaData) rows.getMetaData()).getFormat(column));
                    Object cell = rows.getObject(column);
                    cells.add(cell instanceof byte[] ? "\\x" + HexFormat.of().formatHex((byte[]) cell) : "" + cell);
                }
                return formats + "\t" + String.join(" | ", cells);
            }
        }
    }

    static void bind(PreparedStatement statement, int number, String[] parameter) throws SQLException {
        String value = parameter[1];
        switch (parameter[0]) {
            case "int" -> statement.setLong(number, Long.parseLong(value));
            case "str" -> statement.setString(number, value);
            case "bytes" -> statement.setBytes(number, HexFormat.of().parseHex(value));
            case "UUID" -> statement.setObject(number, UUID.fromString(value));
            case "datetime" -> statement.setObject(number, OffsetDateTime.parse(value.replace(' ', 'T')));
            case "Untyped" -> statement.setObject(number, value, Types.OTHER);
            default -> throw new IllegalArgumentException("unknown kind of parameter: " + parameter[0]);
        }
    }
}
