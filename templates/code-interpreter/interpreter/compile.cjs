// Makes a script of a cell that has types or the syntax of modules, neither of which V8 takes in the global scope.

const ts = require('typescript')

/** The declarations that do what an `import` statement does, such that later cells see the names. */
function importAsDeclarations({ importClause: clause, moduleSpecifier, attributes, assertClause }) {
  const [, keyword, pairs] = /^(\w+)([^]*)/.exec((attributes ?? assertClause)?.getText() ?? '') ?? []
  const load = `await __kernel.import(${moduleSpecifier.getText()}${keyword ? `, { ${keyword}: ${pairs} }` : ''})`
  if (!clause) return `void ${load};`
  if (clause.isTypeOnly) return ''
  const { name, namedBindings } = clause
  const names = name ? [`default: ${name.text}`] : []
  if (namedBindings && ts.isNamespaceImport(namedBindings)) {
    return `const ${namedBindings.name.text} = ${load}, { ${names} } = ${namedBindings.name.text};`
  }
  for (const element of namedBindings?.elements ?? []) {
    if (!element.isTypeOnly) names.push(`${(element.propertyName ?? element.name).getText()}: ${element.name.text}`)
  }
  return `const { ${names} } = ${load};`
}

/** The text that takes a node's place, if it is part of the syntax of modules. */
function replacement(node) {
  if (ts.isImportDeclaration(node)) return importAsDeclarations(node)
  if (node.kind === ts.SyntaxKind.ImportKeyword && ts.isCallExpression(node.parent)) return '__kernel.import'
  // Every declaration of a cell is seen by later ones anyway.
  if (node.kind === ts.SyntaxKind.ExportKeyword && ts.isSourceFile(node.parent.parent)) return ''
  return undefined
}

function withoutModules(code, fileName) {
  let script = ''
  let copied = 0
  const visit = (node) => {
    const text = replacement(node)
    if (text === undefined) return ts.forEachChild(node, visit)
    // Later lines keep their numbers.
    script += code.slice(copied, node.getStart()) + text + node.getText().replace(/[^\n]/g, '')
    copied = node.end
  }
  visit(ts.createSourceFile(fileName, code, ts.ScriptTarget.Latest, true))
  return script + code.slice(copied)
}

/** Types are removed, not checked. */
function withoutTypes(code) {
  // A "use strict" that the compiler added would be the value of a cell that has no other.
  const compilerOptions = { target: 'es2022', module: 'esnext', alwaysStrict: false }
  const { outputText, diagnostics } = ts.transpileModule(code, { compilerOptions, reportDiagnostics: true })
  const mistake = diagnostics.find(({ file }) => file)
  if (!mistake) return outputText
  const { line } = mistake.file.getLineAndCharacterOfPosition(mistake.start)
  throw new SyntaxError(`line ${line + 1}: ${ts.flattenDiagnosticMessageText(mistake.messageText, '\n')}`)
}

module.exports = (code, isTypeScript) =>
  isTypeScript ? withoutTypes(withoutModules(code, 'cell.ts')) : withoutModules(code, 'cell.js')
